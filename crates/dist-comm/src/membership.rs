//! A rank's place in an elastic job, which outlasts each of the job's groups.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::connect::{culprit, with_variables};
use crate::environment::elastic::{self, Invitation, Order, Report};
use crate::environment::report::{self, Blame};
use crate::generation::Generation;
use crate::job::{Health, Job, Master, Rendezvous};
use crate::net::{self, Connection, HANDSHAKE_LIMIT, control};
use crate::resources::{Allowance, ThreadLimit};
use crate::transport::TransportGroup;
use crate::{Backend, Environment, Error, Group, Options, Result, Secret};

/// The launcher keeps the deadlines, and a rank does not outlive it.
const NO_LIMIT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Gives a rank one group after another, as `distkit run` loses hosts and takes in new ones.
///
/// `dist_train::run_elastic` is the usual way to use it, and also carries a trainer's state over.
///
/// ```
/// use dist_comm::{Membership, Options};
///
/// if let Some(mut membership) = Membership::from_env(&Options::default())? {
///     let mut is_done = false;
///     while membership.wait(is_done) {
///         let outcome = membership.connect().and_then(|group| group.barrier());
///         is_done = outcome.is_ok();
///         if !is_done && !membership.has_lost_its_group() {
///             membership.quit(true);
///             return outcome;
///         }
///     }
/// }
/// # dist_comm::Result::<()>::Ok(())
/// ```
pub struct Membership {
    options: Options,
    token: String,
    launcher: Arc<Connection>,
    orders: Arc<Orders>,
    reader: Option<JoinHandle<()>>,
    /// From the last [`Self::wait`].
    invitation: Option<Invitation>,
    /// That of the last [`Self::connect`].
    health: Arc<Health>,
}

#[derive(Default)]
struct Orders {
    heard: Mutex<Heard>,
    changed: Condvar,
}

#[derive(Default)]
struct Heard {
    /// The newest invitation, until the rank takes it.
    invitation: Option<Invitation>,
    /// These three are of the newest invitation.
    generation: Generation,
    health: Option<Arc<Health>>,
    is_interrupted: bool,
    has_ended: bool,
}

impl Membership {
    /// Connects to the launcher of an elastic job. It returns `None` unless `distkit run` started
    /// this process with a range of hosts or with restarts. It returns `None` on MPI, Gloo and NCCL
    /// too, whose ranks are restarted instead. A process may call it only once.
    ///
    /// It reads the variables that [`Group::from_env`] reads, and also sets `RAYON_NUM_THREADS`.
    pub fn from_env(options: &Options) -> Result<Option<Self>> {
        let options = with_variables(options)?.checked()?;
        let environment = Environment::detect()?;
        let is_ours = matches!(options.backend, Backend::Auto | Backend::Shm | Backend::Tcp);
        let Some((token, ticket)) = environment.elastic().filter(|_| is_ours) else {
            return Ok(None);
        };
        if let Some(limit) = ThreadLimit::claim() {
            let own = Allowance::of_this_thread();
            // SAFETY: no thread has been started.
            unsafe { limit.set(own.share(&[own]).cores) };
        }
        let failed = |error| Error::system("reaching the launcher", error);
        let launcher = Arc::new(dial(token, ticket, options.timeout).map_err(failed)?);
        let orders = Arc::<Orders>::default();
        let listen = {
            let launcher = launcher.clone();
            let orders = orders.clone();
            move || orders.follow(&launcher)
        };
        let reader = thread::Builder::new().name("dist-membership".into()).spawn(listen);
        let reader =
            reader.map_err(|error| Error::no_thread("listening to the launcher", error))?;
        Ok(Some(Self {
            options,
            token: token.into(),
            launcher,
            orders,
            reader: Some(reader),
            invitation: None,
            health: Arc::default(),
        }))
    }

    /// Tells the launcher that this rank is ready for a group, and waits until the hosts have agreed
    /// on one. It returns false if there will be none: the job is done, or has failed for good.
    ///
    /// A rank that `is_done` waits too, since another may be lost before its part is.
    pub fn wait(&mut self, is_done: bool) -> bool {
        self.tell(Report::Waiting { is_done });
        let mut heard = self.orders.heard.lock();
        self.orders.changed.wait_while(&mut heard, |it| it.invitation.is_none() && !it.has_ended);
        let Some(invitation) = heard.invitation.take() else {
            drop(heard);
            self.blame();
            return false;
        };
        self.invitation = Some(invitation);
        true
    }

    /// Collective: makes the group that [`Self::wait`] has waited for.
    pub fn connect(&mut self) -> Result<Group> {
        self.health = Arc::default();
        let Some(invitation) = &self.invitation else {
            return Err(Error::invalid("joining a group", "`Membership::wait` must come first"));
        };
        let job = self.meet(invitation).map_err(|error| self.health.fail(error))?;
        self.health = job.health.clone();
        let mut heard = self.orders.heard.lock();
        heard.health = Some(job.health.clone());
        if heard.is_interrupted {
            job.health.fail(Error::Regrouping);
        }
        drop(heard);
        Ok(Group::of_generation(TransportGroup::of_job(job)?, invitation.generation.clone()))
    }

    /// Whether the last group ended because a rank was lost or others are to join. After any other
    /// failure a new group would fail in the same way.
    pub fn has_lost_its_group(&self) -> bool {
        use Error::{Lost, Regrouping, Unresponsive};
        matches!(self.health.check(), Err(Lost { .. } | Unresponsive { .. } | Regrouping))
    }

    /// Tells the launcher that the program has failed by itself, which ends the job. `has_trained`
    /// says whether this rank has taken a step. If it joined late and has not, as happens to a rank
    /// with other settings, only its host leaves the job.
    pub fn quit(&mut self, has_trained: bool) {
        self.blame();
        self.tell(Report::Quit { has_trained });
        // The launcher must have heard this by the time that it sees the process exit.
        self.orders.changed.wait_while(&mut self.orders.heard.lock(), |it| !it.has_ended);
    }

    fn meet(&self, invitation: &Invitation) -> Result<Job> {
        let mut options = self.options.clone();
        options.secret = options.secret.or(Some(Secret::new(&invitation.secret)));
        options.generation = Some(invitation.generation.number);
        if invitation.size == 1 {
            return Ok(Job::of_threads(1, &options)?.remove(0));
        }
        let master = Master {
            host: invitation.master_host.clone(),
            port: invitation.master_port,
            spans_hosts: Some(invitation.spans_hosts),
        };
        let is_cancelled = || self.orders.heard.lock().is_interrupted;
        let rendezvous = Rendezvous {
            rank: invitation.rank,
            size: invitation.size,
            master: &master,
            options: &options,
            deadline: Instant::now() + options.timeout,
            is_cancelled: &is_cancelled,
        };
        rendezvous.run(None).map_err(|error| if is_cancelled() { Error::Regrouping } else { error })
    }

    /// Earlier groups numbered their ranks otherwise, so only the last one's failure is reported.
    fn blame(&self) {
        let Some(rank) = self.invitation.as_ref().map(|it| it.rank) else { return };
        let culprit = self.health.check().err().as_ref().and_then(culprit);
        if let Some(culprit) = culprit.filter(|&culprit| culprit != rank) {
            report::send(&self.token, Blame { rank, culprit });
        }
    }

    /// If the launcher has gone, the reader finds that out.
    fn tell(&self, report: Report) {
        _ = control::write(&mut self.launcher.until_silent_for(HANDSHAKE_LIMIT), &report);
    }
}

fn dial(token: &str, ticket: usize, limit: Duration) -> io::Result<Connection> {
    let start = Instant::now();
    let give_up = &|| start.elapsed() > limit;
    let socket = net::connect(&elastic::address(token)?, give_up)?;
    let connection = Connection::dial(socket, &elastic::credentials(token), give_up)?;
    control::write(&mut connection.until(give_up), &ticket)?;
    Ok(connection)
}

impl Orders {
    fn follow(&self, launcher: &Connection) {
        loop {
            let order = control::read(&mut launcher.until_silent_for(NO_LIMIT));
            let mut heard = self.heard.lock();
            self.changed.notify_all();
            match order {
                Ok(Order::Enter(invitation)) => {
                    let generation = invitation.generation.clone();
                    *heard = Heard { invitation: Some(invitation), generation, ..Heard::default() };
                }
                Ok(Order::Yield) => heard.generation.ask_to_end(),
                Ok(Order::Interrupt) => {
                    heard.is_interrupted = true;
                    heard.health.iter().for_each(|health| _ = health.fail(Error::Regrouping));
                }
                Ok(Order::End) | Err(_) => return heard.has_ended = true,
            }
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.launcher.shut_down(Shutdown::Both);
        self.reader.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for Membership {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let generation = self.invitation.as_ref().map(|it| &it.generation);
        f.debug_tuple("Membership").field(&generation).finish()
    }
}
