//! Filters, terms, a pack's index, and the tables that configure them.

use std::collections::HashSet;
use std::sync::Arc;

use fastrand::Rng;
use roundhouse_formats::config::Config;
use roundhouse_formats::search::{Conditions, Filter, Term, fits, message_terms};
use roundhouse_formats::stored::index::{self, Shape};
use roundhouse_formats::stored::messages::{Block, Messages, Stamp, put_message};
use roundhouse_formats::stored::pack::{self, PackWriter, Summary, TRAILER_BYTES};
use roundhouse_formats::stored::segment::Place;

use crate::scribe::{bytes_from, mutate};

fn filter(words: &[&str], regexes: &[&str], fields: &[&str]) -> Filter {
    let owned = |texts: &[&str]| texts.iter().map(|it| it.to_string()).collect();
    Filter::new(&Conditions { words: owned(words), regexes: owned(regexes), fields: owned(fields) })
        .unwrap()
}

#[test]
fn a_star_stands_for_any_bytes() {
    fn slowly(pattern: &[u8], name: &[u8]) -> bool {
        match pattern {
            [] => name.is_empty(),
            [b'*', rest @ ..] => (0..=name.len()).any(|at| slowly(rest, &name[at..])),
            [byte, rest @ ..] => name.first() == Some(byte) && slowly(rest, &name[1..]),
        }
    }
    let mut random = Rng::with_seed(1);
    for _ in 0..20_000 {
        let (pattern, name) =
            (bytes_from(b"ab*", 5, &mut random), bytes_from(b"ab", 6, &mut random));
        assert_eq!(fits(&pattern, &name), slowly(&pattern, &name), "{pattern:?} {name:?}");
    }
}

#[test]
fn words_are_whole_and_in_any_case_and_fields_are_exact() {
    let json = r#"{"level":"ERROR","http":{"status":500},"a.b":[1.50,"x<y"],"msg":"Ошибка 文件"}"#;
    let escaped = json.replace('<', r"\u003c");
    let passing = [
        filter(&["error", "STATUS\":500", "ошибка", "件"], &[r"^\{.*\}$"], &[]),
        filter(&[], &[], &["level=ERROR", "http.status=500", "a.b=1.50", "a.b=x<y"]),
    ];
    let failing = [
        filter(&["err"], &[], &[]),
        filter(&["error", "absent"], &[], &[]),
        filter(&[], &["error"], &[]),
        filter(&[], &[], &["level=error"]),
        filter(&[], &[], &["status=500"]),
    ];
    for message in [json, &escaped, &format!("{json}\n")] {
        assert!(passing.iter().all(|it| it.passes(message.as_bytes())), "{message}");
        assert!(failing.iter().all(|it| !it.passes(message.as_bytes())), "{message}");
    }
    let bad = Conditions { regexes: vec!["(".into()], ..Conditions::default() };
    assert!(Filter::new(&bad).err().unwrap().contains("unclosed group"));
}

#[test]
fn neither_terms_nor_the_lead_rule_out_a_message_that_passes() {
    let pieces = ["k", "K", "\u{212a}", "_", "1.", "22.", "3", "123456", " ", ".", "<", "é", "\n"];
    let mut passed = 0;
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let mut text =
            |len| String::from_iter((0..len).map(|_| pieces[random.usize(..pieces.len())]));
        let wanted = if seed % 8 < 2 { "1.22.1.3".into() } else { text(seed % 5) };
        let message = |number: u64| match number % 3 {
            0 => text(12),
            1 => text(2) + &wanted + &text(2),
            _ => serde_json::json!({ "f": wanted.clone() + &text(number % 2) })
                .to_string()
                .replace('<', r"\u003c"),
        };
        let (messages, mut entries) = (Vec::from_iter((0..30).map(message)), Vec::new());
        messages.iter().for_each(|message| put_message(&mut entries, message.as_bytes()));
        let field = format!("f={wanted}");
        let filter =
            if seed % 2 == 0 { filter(&[&wanted], &[], &[]) } else { filter(&[], &[], &[&field]) };
        let expected =
            Vec::from_iter(messages.iter().map(String::as_bytes).filter(|it| filter.passes(it)));
        let mut scanned = Vec::new();
        filter.scan(Messages::new(&entries, 0), |_| true, |message| scanned.push(message.bytes));
        assert_eq!(scanned, expected, "seed {seed}");
        for message in expected {
            let mut terms = HashSet::new();
            message_terms(message, &mut |term| terms.extend([term]));
            assert!(filter.terms.iter().all(|term| terms.contains(term)), "seed {seed}");
            passed += 1;
        }
    }
    assert!(passed > 1000);
    assert_eq!(filter(&["10.0.3.44"], &[], &[]).terms.len(), 1);
}

#[test]
fn an_index_never_misses_a_block_and_seldom_names_a_wrong_one() {
    for (seed, blocks, terms) in [(1, 1, 0), (2, 1, 9000), (3, 40, 2000), (4, 700, 20)] {
        let mut random = Rng::with_seed(seed);
        let mut block = |_| {
            let mut own = Vec::from_iter((0..terms).map(|_| random.u32(..)));
            own.extend([0, Term::MAX].into_iter().take(terms));
            own.sort_unstable();
            own
        };
        let (blocks, mut pages) = (Vec::from_iter((0..blocks).map(&mut block)), Vec::new());
        index::build(&blocks, |page| pages.push(page.to_vec()));
        let shape = Shape { pages: pages.len() as u64, blocks: blocks.len() as u64 };
        let look_up = |term| shape.look_up(term, &pages[shape.place(term).0 as usize]);
        for (at, own) in blocks.iter().enumerate().step_by(1 + blocks.len() / 10) {
            let sample = own.iter().step_by(1 + terms / 20).chain(own.last());
            assert!(sample.into_iter().all(|&term| look_up(term)[at]), "seed {seed}");
        }
        let wrong = (0..300).flat_map(|_| look_up(random.u32(..))).filter(|&found| found).count();
        assert!(wrong <= 5 + 300 * blocks.len() / 200, "seed {seed}: {wrong}");
        assert!(pages.concat().len() <= blocks.concat().len() * 10 / 8 + 8 * pages.len());
    }
}

#[test]
fn a_pack_describes_itself() {
    let block = |first: u64| {
        let (mut block, mut entries) = (Block::empty(first), Vec::new());
        (first..first + 5)
            .for_each(|offset| put_message(&mut entries, format!("word{offset}").as_bytes()));
        block.extend(Some(Stamp { time: first, spool: 0 }), 5, &entries);
        Arc::new(block)
    };
    let place = Place { store: 7, segment: 8 };
    let mut writer = PackWriter::new(place, b"web".into(), "host".into());
    let mut bytes = writer.add(pack::squeeze(&[block(0), block(5)], 2, 3).unwrap());
    bytes.extend(writer.add(pack::squeeze(&[block(10)], 10, 3).unwrap()));
    assert!(pack::squeeze(&[block(0), block(6)], 0, 3).is_err());
    let (rest, summary, _) = writer.finish();
    bytes.extend(rest);

    let at =
        pack::decode_trailer(&bytes[bytes.len() - TRAILER_BYTES as usize..], bytes.len() as u64)
            .unwrap();
    assert_eq!(Summary::decode(&bytes[at.start as usize..at.end as usize]), Ok(summary.clone()));
    let outline = summary.heads.iter().map(|it| (it.first..it.end, it.first_time, it.last_time));
    assert_eq!(Vec::from_iter(outline), [(2..10, 0, 5), (10..15, 10, 10)]);
    let (head, body) = place.open_block(&bytes).unwrap();
    let (first, mut scratch) = (Block { head, body: body.into() }, Vec::new());
    assert_eq!(first.messages(&mut scratch).unwrap().next().unwrap().bytes, b"word2");
    let term = filter(&["WORD12"], &[], &[]).terms[0];
    let page = pack::decode_page(&bytes[summary.page_bounds(0)[0] as usize..]).unwrap();
    assert_eq!(summary.shape().look_up(term, page), [false, true]);
    for seed in 0..500 {
        let (mut mutant, mut page) = (first.clone(), page.to_vec());
        [&mut mutant.body, &mut page]
            .into_iter()
            .for_each(|it| mutate(it, &mut Rng::with_seed(seed)));
        drop((
            mutant.messages(&mut scratch).map(Iterator::count),
            summary.shape().look_up(term, &page),
        ));
    }
}

#[test]
fn a_mistake_in_a_policy_or_a_saved_search_is_named_with_its_line() {
    let mistakes = [
        ("[[logs.policy]]\ncategory = '*'\ncold_after = '7d'", "needs a bucket"),
        (
            "[[logs.policy]]\ncategory = '*'\nwarm_after = '7d'\ndelete_after = '1d'",
            "must not decrease",
        ),
        ("[[logs.policy]]\ncategory = '*'\ndelete_after = '0s'", "above 0"),
        ("[[logs.policy]]\ndelete_after = '1d'", "category"),
        ("[logs.tiers]\nwindow = '25:00-03:00'", "not a window"),
        ("[logs.prices]\nssd = -1", "a price"),
        ("[[logs.search]]\nname = 'a'\ncategory = '*'\nregex = '['", "regular expression"),
    ];
    for (text, cause) in mistakes {
        let error = Config::parse(&format!("\n\n{text}")).unwrap_err();
        assert!(error.line >= 3 && error.message.contains(cause), "{error}");
    }
    let window =
        Config::parse("[logs.tiers]\nwindow = '22:30 - 6:00'").unwrap().logs.tiers.window.unwrap();
    assert_eq!(
        [0, 359, 360, 1349, 1350].map(|it| window.holds(it)),
        [true, true, false, false, true]
    );
}
