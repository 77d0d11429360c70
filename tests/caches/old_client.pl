# Debian's client for the 2011 protocol. It takes the server's address, and leaves tuples behind
# for a modern client to read.
use strict;
use warnings;
use MR::Tarantool::Box;
use Test::More;

my $id = { index_name => 'id', keys => [0] };
my $box = MR::Tarantool::Box->new({
    servers => $ARGV[0], raise => 0, timeout => 60, default_space => 0,
    spaces => [
        { space => 0, format => 'L&LQl', default_index => 'id', indexes => [
            $id, { index_name => 'email', keys => [1] }, { index_name => 'visits', keys => [2, 1] },
        ] },
        { space => 1, format => 'L&L', indexes => [{%$id}] },
        { space => 2, format => 'L', indexes => [{%$id}] },
        { space => 9, format => 'L', indexes => [{%$id}] },
    ],
});
sub code { sprintf '%#06x', $box->Error }
sub ids { [map { $_->[0] } @_] }

is_deeply [$box->Select(100)], [[100, 'new@example.org', 1, 5, -2]], 'what a modern client wrote';

ok $box->Insert(1, 'ann@example.org', 7, 2**40, -5), 'insert';
ok $box->Add(2, 'bob@example.org', 7, 1, 0), 'add';
is_deeply $box->Insert(3, 'cy@example.org', 9, 2, 3, { want_inserted_tuple => 1 }),
    [3, 'cy@example.org', 9, 2, 3], 'insert returns its tuple';
ok !$box->Add(2, 'other@example.org', 0, 0, 0) && code() eq '0x3702', 'add of a known key';
ok !$box->Insert(4, 'ann@example.org', 0, 0, 0) && code() eq '0x3702', 'a secondary duplicate';
ok !$box->Replace(4, 'dee@example.org', 0, 0, 0) && code() eq '0x3102', 'replace of no tuple';
ok $box->Replace(2, 'bob@example.org', 7, 6, 0), 'replace';

is_deeply [$box->Select(1)], [[1, 'ann@example.org', 7, 2**40, -5]], 'select by primary key';
is_deeply ids($box->Select(3, 77, 1)), [3, 1], 'select of several keys';
is_deeply ids($box->Select('bob@example.org', { use_index => 'email' })), [2], 'by secondary key';
is_deeply ids($box->Select([[7]], { use_index => 'visits' })), [1, 2], 'by a partial key';
is_deeply ids($box->Select([[7], [9], [1]], { use_index => 'visits', offset => 1, limit => 2 })),
    [2, 3], 'offset and limit span the keys';

is_deeply $box->UpdateMulti(1, [2 => num_sub => 2], [2 => or => 16], [3 => add => -1],
    [4 => add => 7], [1 => prepend => 'jo'], [1 => cutend => 3], [1 => append => 'net'],
    { want_updated_tuple => 1 }), [1, 'joann@example.net', 21, 2**40 - 1, 2], 'update';
is $box->Update(77, 2, 1) + 0, 0, 'update of no tuple';
ok !$box->Update(1, 0, 50) && code() eq '0x3802', 'update of the primary key';

is_deeply $box->Call('visit', ['bob@example.org', '3'], { unpack_format => 'L&LQl' }),
    [[2, 'bob@example.org', 10, 6, 0]], 'call';
ok !$box->Call('visit', ['bob@example.org'], { unpack_format => '&' }), 'a call that fails';
ok !$box->Call('os.exit', [], { unpack_format => '&' }), 'a call without the right';
like $box->ErrorStr, qr/access.*denied/, 'is refused as such';

is_deeply $box->Delete(3, { want_deleted_tuple => 1 }), [3, 'cy@example.org', 9, 2, 3], 'delete';
is $box->Delete(3) + 0, 0, 'delete of no tuple';
is $box->Delete(100) + 0, 1, 'delete without flags';

ok $box->Insert(5, 'text', 2**32 - 1, { space => 1 }), 'insert into a space with no format';
is_deeply $box->UpdateMulti(5, [2 => add => 66], { space => 1, want_updated_tuple => 1 }),
    [5, 'text', 65], 'an untyped sum wraps around';
ok !$box->Insert(1, { space => 2 }) && $box->ErrorStr =~ /denied/, 'a space without the right';
ok !$box->Insert(1, { space => 9 }) && code() eq '0x3902', 'no such space';

done_testing;
