//! Random writes, rotations, outages and kills.

use std::time::Duration;

use crate::site::{Site, numbered, text};

fn rotate(site: &Site, count: usize, random: &mut fastrand::Rng) {
    for number in (1..=count).rev() {
        let ending = if site.path(&format!("app.log.{number}")).exists() { "" } else { ".gz" };
        site.rename(
            &format!("app.log.{number}{ending}"),
            &format!("app.log.{}{ending}", number + 1),
        );
    }
    if random.bool() {
        site.rename("app.log", "app.log.1");
    } else {
        site.copy_and_truncate("app.log", "app.log.1");
    }
    site.append("app.log", "");
    if random.bool() {
        site.gzip("app.log.1");
    }
}

#[test]
fn every_line_arrives_once_and_in_order() {
    let rounds = std::env::var("RIG_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds {
        eprintln!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let mut site = Site::new(&[random.choice(["app.log", "app.log*"]).unwrap()]);
        let (mut written, mut rotations) = (0, 0);
        site.append("app.log", "");
        site.start();
        for _ in 0..250 {
            match random.u8(..20) {
                0..8 => {
                    let count = 1 << random.u8(..13);
                    site.append("app.log", text(written..written + count));
                    written += count;
                }
                8..12 => {
                    rotate(&site, rotations, &mut random);
                    rotations += 1;
                }
                12 => {
                    site.kill();
                    site.start();
                }
                13 => site.collector.state().is_down = random.u8(..3) == 0,
                _ => std::thread::sleep(Duration::from_millis(random.u64(..40))),
            }
        }
        site.collector.state().is_down = false;
        site.kill();
        site.finish_with(&numbered(0..written));
        assert!(!site.log().contains("file was lost"));
    }
}
