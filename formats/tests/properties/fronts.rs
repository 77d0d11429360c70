//! memcached's parser however its input is cut, and the fields and updates of the 2011 protocol.

use fastrand::Rng;
use roundhouse_formats::definition::{FieldDef, FieldType, IndexDef, IndexKind, KeyPart, SpaceDef};
use roundhouse_formats::legacy::{self, Fields, Types};
use roundhouse_formats::memcached::{Frame, Header, Op, Parser};
use roundhouse_formats::msgpack::{Reader, Value, decode, encode};
use roundhouse_formats::{Code, tuple};

/// The frames of the commands in `input`, which arrives in pieces of the sizes given.
fn frames(input: &[u8], mut piece_bytes: impl FnMut() -> usize) -> Vec<Vec<u8>> {
    let (mut parser, mut frames, mut taken, mut arrived) = (Parser::new(8), Vec::new(), 0, 0);
    while arrived < input.len() {
        arrived = input.len().min(arrived + piece_bytes());
        let mut rest = &input[taken..arrived];
        while let Some(command) = parser.next(&mut rest) {
            let mut frame = Vec::new();
            Frame::encode(&command, 1, 2, &mut frame);
            assert_eq!(Frame(&frame).command(), command);
            assert_eq!(decode(Frame(&frame).index_key()).unwrap()[0].as_slice(), Some(command.key));
            frames.push(frame);
        }
        taken = arrived - rest.len();
    }
    frames
}

#[test]
fn commands_do_not_depend_on_how_their_bytes_arrive() {
    let long_key = "k".repeat(251);
    let words = [
        "set", "cas", "get", "gats", "incr", "delete", "k", "0", "1", "9", "-1", "noreply", "",
        &long_key,
    ];
    for seed in 0..500 {
        let (mut random, mut input) = (Rng::with_seed(seed), Vec::new());
        for _ in 0..30 {
            if seed % 2 == 0 {
                let line = (0..random.u8(..7)).map(|_| random.choice(words).unwrap());
                input.extend(Vec::from_iter(line).join(" ").bytes());
                input.extend(
                    random.choice(["\r\n", "\n", "\r\nset k 0 0 1\r\nx\r\n"]).unwrap().bytes(),
                );
            } else {
                let sizes = [&[0, 4, 8, 20][..], &[0, 1, 251], &[0, 0, 8, 9]];
                let parts =
                    sizes.map(|sizes| &long_key.as_bytes()[..*random.choice(sizes).unwrap()]);
                Header { opcode: random.u8(..0x26), ..Header::default() }.encode(parts, &mut input);
            }
        }
        let whole = frames(&input, || usize::MAX);
        assert!(
            whole.len() >= 10 && whole == frames(&input, || random.usize(1..40)),
            "seed {seed}"
        );
    }
}

#[test]
fn a_line_over_its_limit_is_refused_and_the_next_is_read() {
    let ops = |start: &str, bytes: usize| {
        let line = format!("{start}{}\r\nversion\r\n", " ".repeat(bytes - start.len() - 2));
        Vec::from_iter(frames(line.as_bytes(), || 5000).iter().map(|frame| Frame(frame).op()))
    };
    assert_eq!(ops("get a", 1 << 20), [Op::Get, Op::End, Op::Version]);
    assert_eq!(ops("get a", (1 << 20) + 1), [Op::Invalid, Op::Version]);
    assert_eq!(ops("delete a", 2048), [Op::Delete, Op::Version]);
    assert_eq!(ops("delete a", 2049), [Op::Invalid, Op::Version]);
}

fn space(columns: &[(FieldType, Option<u8>)]) -> SpaceDef {
    let field = |&(kind, legacy_bytes)| FieldDef { legacy_bytes, ..FieldDef::new("", kind, false) };
    let parts = vec![KeyPart { field: 0, kind: columns[0].0, nullable: false }];
    let primary = IndexDef { id: 0, name: "".into(), kind: IndexKind::Tree, unique: true, parts };
    SpaceDef {
        fields: columns.iter().map(field).collect(),
        indexes: vec![primary],
        ..SpaceDef::default()
    }
}

fn wire(fields: &[&[u8]]) -> Vec<u8> {
    let mut tuple = (fields.len() as u32).to_le_bytes().to_vec();
    fields.iter().for_each(|field| Fields::push(field, &mut tuple));
    tuple
}

#[test]
fn a_field_that_its_type_accepts_comes_back_unchanged() {
    use FieldType::*;
    let mut random = Rng::with_seed(1);
    for (kind, width, sizes) in [
        (Unsigned, None, &[4, 8][..]),
        (Integer, None, &[4, 8]),
        (Number, None, &[4, 8]),
        (Unsigned, Some(1), &[1]),
        (Integer, Some(2), &[2]),
        (Integer, Some(8), &[8]),
        (Double, None, &[8]),
        (Uuid, None, &[16]),
        (String, None, &[0, 127, 128, 16383, 16384]),
        (Varbinary, None, &[0, 300]),
    ] {
        let space = space(&[(kind, width)]);
        for _ in 0..200 {
            let mut field = vec![0; *random.choice(sizes).unwrap()];
            random.fill(&mut field);
            let (sent, mut stored, mut back) = (wire(&[&field, b"rest"]), Vec::new(), Vec::new());
            let types = Types(Some(&space));
            types.pack_tuple(legacy::Reader(&sent).tuple().unwrap(), &mut stored).unwrap();
            assert!(kind.accepts(Reader::new(&stored[1..]).token().unwrap()), "{kind:?}");
            types.unpack_tuple(&mut Reader::new(&stored), &mut back).unwrap();
            assert_eq!(back[4..], sent, "{kind:?}");
        }
    }
}

#[test]
fn updates_work_on_bytes_and_leave_other_fields_alone() {
    let space = space(&[
        (FieldType::Unsigned, None),
        (FieldType::Unsigned, None),
        (FieldType::String, None),
    ]);
    let update = |operations: &[(i32, u8, &[u8])]| {
        let (mut encoded, mut new) = ((operations.len() as u32).to_le_bytes().to_vec(), Vec::new());
        for (field, code, argument) in operations {
            encoded.extend(field.to_le_bytes().into_iter().chain([*code]));
            Fields::push(argument, &mut encoded);
        }
        let old = encode(&tuple![1, 10, "hello", 5, tuple![1.5]]);
        let outcome = legacy::update(&space, &old, legacy::Reader(&encoded), &mut new);
        outcome.map(|()| decode(&new).unwrap()).map_err(|error| error.code())
    };
    let (int, array) = (i32::to_le_bytes, || tuple![1.5]);
    let splice = |offset, cut| wire(&[&int(offset), &int(cut), b"XY"]).split_off(4);
    let text = |text: &str| -> Result<Value, Code> { Ok(tuple![1, 10, text, 5, array()]) };

    let sums = [(1, 1, &int(-11)[..]), (3, 4, &int(2)), (3, 3, &int(1)), (3, 2, &int(3))];
    assert_eq!(update(&sums), Ok(tuple![1, u32::MAX, "hello", 2, array()]));
    assert_eq!(update(&[(2, 5, &splice(1, 2))]), text("hXYlo"));
    assert_eq!(update(&[(2, 5, &splice(-1, 9))]), text("hellXY"));
    assert_eq!(update(&[(2, 5, &splice(99, 0))]), text("helloXY"));
    assert_eq!(update(&[(2, 5, &splice(1, -1))]), text("hXYo"));
    assert_eq!(
        update(&[(3, 6, b""), (-1, 7, b"z"), (5, 0, b"!")]),
        Ok(tuple![1, 10, "hello", array(), "z", "!"])
    );
    assert_eq!(update(&[(3, 6, &int(-1)), (2, 7, b"new")]), Ok(tuple![1, 10, "new", "hello"]));
    for (operation, code) in [
        ((2, 5, &splice(-6, 0)[..]), Code::UPDATE_SPLICE),
        ((2, 1, &int(1)), Code::FIELD_TYPE),
        ((1, 0, b"abc"), Code::FIELD_TYPE),
        ((1, 1, &[1; 8]), Code::UPDATE_ARG_TYPE),
        ((6, 0, b""), Code::NO_SUCH_FIELD_NO),
        ((1, 8, b""), Code::UNKNOWN_UPDATE_OP),
        ((0, 1, &int(1)), Code::CANT_UPDATE_PRIMARY_KEY),
    ] {
        assert_eq!(update(&[operation]), Err(code));
    }
}
