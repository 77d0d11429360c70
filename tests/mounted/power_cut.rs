//! Shows that the real ring really flushes.

use roundhouse_formats::tuple;

use crate::ext4::{self, Mounted};
use crate::support::schema::call;
use crate::support::server::{Server, scratch};
use crate::support::workload::Workload;
use crate::support::{OnFailure, seeds};
use crate::volatile::VolatileDrive;

#[test]
fn a_power_cut_loses_nothing_acknowledged() {
    let (scratch, seeds) = (scratch(), seeds(20));
    let platter = scratch.path().join("platter");
    ext4::format(&platter, 512 << 20);
    let mut workload = Workload::new(seeds.start, 6);
    let mut random = fastrand::Rng::with_seed(seeds.start);
    for round in seeds.clone() {
        let _failure = OnFailure(format!("RIG_SEED={}, round {round}", seeds.start));
        let drive = VolatileDrive::new(&platter);
        let mounted = Mounted::new(&drive.image());
        let server = Server::start(&mounted.path("new/data"), random.usize(1..5), &[]);
        workload.verify(&server);
        workload.during(server, |server, load| {
            load.wait_for_replies(random.u64(1..1500));
            let mut admin = server.admin();
            if random.bool() {
                admin.send(&call("box.snapshot", &tuple![], 0)).unwrap();
                load.wait_for_replies(random.u64(..1000));
            }
            drive.cut_power([0.0, 0.5, 0.9][round as usize % 3], &mut random, server);
        });
    }
    let mounted = Mounted::new(&platter);
    workload.verify(&Server::start(&mounted.path("new/data"), 2, &[]));
}
