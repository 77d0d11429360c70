//! A disk that fills up: writes are refused and leave no trace, reads go on, and all resumes.

use std::fs;
use std::io::{ErrorKind, Write};

use roundhouse_formats::tuple;

use crate::ext4::{self, Mounted};
use crate::support::server::{Server, assert_succeeds, run, scratch, wait_until};
use crate::support::workload::Workload;
use crate::volatile::VolatileDrive;

/// Takes every free block.
pub fn fill(mounted: &Mounted) {
    let mut filler =
        fs::File::options().create(true).append(true).open(mounted.path("filler")).unwrap();
    // Writing back gives up blocks that were only reserved.
    for _ in 0..3 {
        let error = std::iter::repeat_with(|| filler.write_all(&[1; 4096])).find_map(Result::err);
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::StorageFull));
        filler.sync_all().unwrap();
    }
}

fn run_until_refused(workload: &mut Workload, server: Server, mounted: &Mounted) -> Server {
    let goal = workload.refused + 200;
    let server = workload.during(server, |server, load| {
        fill(mounted);
        wait_until("writes are refused", || load.workload().refused > goal);
        server
    });
    workload.verify(&server);
    server
}

fn free_and_resume(workload: &mut Workload, server: Server, mounted: &Mounted) -> Server {
    fs::remove_file(mounted.path("filler")).unwrap();
    let server = workload.during(server, |server, load| {
        wait_until("no write is refused", || {
            let refused = load.workload().refused;
            load.wait_for_replies(500);
            load.workload().refused == refused
        });
        server
    });
    workload.verify(&server);
    server
}

#[test]
fn a_full_disk_refuses_writes_serves_reads_starts_and_resumes_unaided() {
    let scratch = scratch();
    let image = scratch.path().join("image");
    ext4::format(&image, 96 << 20);
    let drive = VolatileDrive::new(&image);
    let mounted = Mounted::new(&drive.image());
    let (data, mut workload) = (mounted.path("data"), Workload::new(0, 6));
    let server = workload.run(Server::start(&data, 2, &[]), 500);

    let server = run_until_refused(&mut workload, server, &mounted);
    fill(&mounted);
    assert!(server.admin().call("box.snapshot", &tuple![]).is_err());
    let mut server = free_and_resume(&mut workload, server, &mounted);
    server.snapshot();

    for (cores, end) in [(3, Server::kill as fn(Server)), (1, Server::stop)] {
        end(run_until_refused(&mut workload, server, &mounted));
        fill(&mounted);
        server = Server::start(&data, cores, &[]);
        workload.verify(&server);
        server = run_until_refused(&mut workload, server, &mounted);
        server = free_and_resume(&mut workload, server, &mounted);
    }

    // The last writes that found room are as durable as any.
    let server = run_until_refused(&mut workload, server, &mounted);
    drive.cut_power(0.0, &mut fastrand::Rng::new(), server);
    drop((mounted, drive));
    let mounted = Mounted::new(&image);
    assert_succeeds(run("check", &mounted.path("data"), None));
    workload.verify(&Server::start(&mounted.path("data"), 2, &[]));
}
