use fastrand::Rng;
use roundhouse_formats::iproto::replication::{Row, Vclock, acknowledgement, subscribe};
use roundhouse_formats::iproto::split_frame;

#[test]
fn a_vclock_survives_its_messages_and_damage_never_panics() {
    for seed in 0..500 {
        let (mut rng, mut vclock) = (Rng::with_seed(seed), Vclock::default());
        (0..rng.u8(..8)).for_each(|_| vclock.advance(rng.u64(..32), rng.u64(..) >> rng.u8(..64)));
        for frame in [acknowledgement(&vclock), subscribe("uuid", &vclock)] {
            let mut content = split_frame(&frame).unwrap().unwrap().0.to_vec();
            assert_eq!(Row::decode(&content).unwrap().vclock().unwrap(), vclock, "seed {seed}");
            let at = rng.usize(..content.len());
            content[at] = rng.u8(..);
            if let Ok(row) = Row::decode(&content) {
                let _ = (row.vclock(), row.ballot_vclock(), row.replica_set());
            }
        }
    }
}

#[test]
fn a_transaction_ends_with_its_flag_or_its_only_row() {
    let ends = |header: &[u8]| Row::decode(header).unwrap().ends_transaction;
    assert!(ends(&[0x82, 0, 2, 3, 7]));
    assert!(!ends(&[0x83, 0, 2, 3, 7, 8, 0]));
    assert!(ends(&[0x84, 0, 2, 3, 8, 8, 1, 9, 1]));
}
