//! Asking the cores for their counters, for a scrape and once a second for the dashboard's history.

use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::future::{join, join_all};
use futures::lock::Mutex as AsyncMutex;
use roundhouse_logs::{Logs, Status};
use roundhouse_perf::monitor::{History, Readings, Roster};
use roundhouse_replication::Hub;
use roundhouse_store::{Core, Shared};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::{LAYOUT, Sample, cores, host, logs, rosters};
use crate::network::Census;

/// A core that takes longer, as in a long Lua call, is shown with its previous counters.
const ANSWER_TIME_MAX: Duration = Duration::from_millis(500);
/// However many ask, which takes no login, the cores are interrupted only this often.
const PAUSE_MIN: Duration = Duration::from_millis(50);

/// A core's end of the line.
pub struct Probe(Inbox<Sample>);

type Inbox<T> = mpsc::Receiver<oneshot::Sender<T>>;

impl Probe {
    pub fn attach(mut self, core: &Rc<Core>) {
        let own = core.clone();
        core.spawn(async move {
            while let Some(answer) = self.0.next().await {
                let _ = answer.send(Sample::take(&own).await);
            }
            Ok(())
        });
    }
}

struct Line<T> {
    questions: mpsc::Sender<oneshot::Sender<T>>,
    /// A core is not asked again until it has answered.
    unanswered: Option<(Instant, oneshot::Receiver<T>)>,
}

impl<T> Line<T> {
    fn new() -> (Self, Inbox<T>) {
        let (questions, inbox) = mpsc::channel(1);
        (Self { questions, unanswered: None }, inbox)
    }

    async fn ask(&mut self, latest: &mut T) {
        if let Some((_, answer)) = &mut self.unanswered {
            let Ok(Some(late)) = answer.try_recv() else { return };
            *latest = late;
        }
        let (asked, (question, mut answer)) = (Instant::now(), oneshot::channel());
        // It fails only if no one answers on this line, and then the answer is cancelled at once.
        let _ = self.questions.try_send(question);
        self.unanswered = None;
        match timeout(ANSWER_TIME_MAX, &mut answer).await {
            Ok(Ok(sample)) => *latest = sample,
            _ => self.unanswered = Some((asked, answer)),
        }
    }
}

/// The log collector answers for all cores at once, and so has a line of its own.
async fn answer_for_logs(logs: Logs, mut inbox: Inbox<Option<Status>>) {
    while let Some(answer) = inbox.next().await {
        let _ = answer.send(if logs.is_ready() { Some(logs.status().await) } else { None });
    }
}

struct Collector {
    lines: Vec<Line<Sample>>,
    samples: Vec<Sample>,
    logs: (Line<Option<Status>>, Option<Status>),
    rosters: Vec<Roster>,
    /// With the time when the cores were asked.
    latest: (Instant, Arc<Readings>),
}

pub struct Monitor {
    pub(super) shared: Arc<Shared>,
    pub(super) census: Arc<Census>,
    hub: Option<Arc<Hub>>,
    pub(super) started: (Instant, SystemTime),
    collector: AsyncMutex<Collector>,
    history: Mutex<History>,
}

impl Monitor {
    /// Also returns a probe for each core.
    pub fn new(
        shared: Arc<Shared>,
        census: Arc<Census>,
        logs: Option<Logs>,
        hub: Option<Arc<Hub>>,
    ) -> (Arc<Self>, Vec<Probe>) {
        let (lines, inboxes): (Vec<_>, Vec<_>) =
            (0..shared.settings.cores).map(|_| Line::new()).unzip();
        let (probes, (logs_line, logs_inbox)) =
            (inboxes.into_iter().map(Probe).collect(), Line::new());
        if let Some(logs) = logs {
            roundhouse_io::side::runtime().spawn(answer_for_logs(logs, logs_inbox));
        }
        let started = (Instant::now(), SystemTime::now());
        let collector = AsyncMutex::new(Collector {
            samples: lines.iter().map(|_| Sample::default()).collect(),
            lines,
            logs: (logs_line, None),
            rosters: rosters(),
            latest: (started.0, Arc::default()),
        });
        let history = Mutex::new(History::new(&LAYOUT));
        (Arc::new(Self { shared, census, hub, started, collector, history }), probes)
    }

    /// Readings that were taken after this call began.
    pub(super) async fn read(&self) -> Arc<Readings> {
        let wanted = Instant::now();
        let Collector { lines, samples, logs: (logs_line, status), rosters, latest } =
            &mut *self.collector.lock().await;
        if latest.0 > wanted {
            return latest.1.clone();
        }
        if let Some(rest) = PAUSE_MIN.checked_sub(latest.0.elapsed()) {
            sleep(rest).await;
        }
        let (asked, mut readings) = (Instant::now(), Readings::default());
        let of_cores = lines.iter_mut().zip(&mut *samples).map(|(line, sample)| line.ask(sample));
        join(join_all(of_cores), logs_line.ask(status)).await;
        status.iter().for_each(|status| logs::read(status, &mut readings));
        Sample::read_all(samples, &mut readings);
        for (number, line) in lines.iter().enumerate() {
            let silence =
                line.unanswered.as_ref().map_or(0.0, |(asked, _)| asked.elapsed().as_secs_f64());
            readings.add(&cores::SILENCE, &[&number.to_string()], silence);
        }
        host::read(self, &mut readings).await;
        super::volumes::read(&mut readings);
        self.hub.iter().for_each(|hub| super::replication::read(hub, &mut readings));
        rosters.iter_mut().for_each(|roster| roster.apply(&mut readings));
        *latest = (asked, Arc::new(readings));
        latest.1.clone()
    }

    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().expect("a panic ends the process")
    }

    pub(super) fn uptime_seconds(&self) -> f64 {
        self.started.0.elapsed().as_secs_f64()
    }

    pub async fn keep_history(self: Arc<Self>) {
        let mut seconds = interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            seconds.tick().await;
            let readings = self.read().await;
            self.history().record(self.uptime_seconds(), readings);
        }
    }
}
