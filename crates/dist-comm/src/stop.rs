//! Turns the signals that would end a process into a request to save and stop.

use std::ffi::c_int;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::flag;

use crate::{Environment, Error, Group, ReduceOp, Result};

const SIGNALS: [c_int; 7] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU];

/// Lets a training loop save before a signal ends it.
///
/// It catches SIGTERM, Ctrl-C, SIGQUIT, a closed terminal's SIGHUP, and the warnings that
/// schedulers send: SIGUSR1, SIGUSR2 and SIGXCPU. They stay caught until the process ends. Under
/// `nohup`, SIGHUP stays ignored. A second Ctrl-C ends the process at once.
///
/// ```
/// use dist_comm::{Group, Options, StopSignal};
///
/// let group = Group::from_env(&Options::default())?;
/// let stop = StopSignal::catch()?;
/// for _step in 0..100 {
///     // Train one step here.
///     if stop.has_come(&group)? {
///         break;
///     }
/// }
/// // Save here, and return `stop.exit_code()` from `main` if steps are left.
/// # dist_comm::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct StopSignal {
    has_come: Arc<AtomicBool>,
    number: Arc<AtomicUsize>,
}

impl StopSignal {
    /// Starts to catch SIGTERM, Ctrl-C and the other signals that ask this process to end.
    pub fn catch() -> Result<Self> {
        let stop = Self { has_come: Arc::default(), number: Arc::new((SIGTERM as usize).into()) };
        // A launcher passes Ctrl-C on, so a rank can get one press twice. It counts them itself.
        let is_alone = Environment::detect()?.launcher().is_none();
        stop.register(is_alone).map_err(|error| Error::system("catch signals", error))?;
        Ok(stop)
    }

    fn register(&self, counts_presses: bool) -> std::io::Result<()> {
        if counts_presses {
            let was_pressed = Arc::new(AtomicBool::new(false));
            flag::register_conditional_default(SIGINT, was_pressed.clone())?;
            flag::register(SIGINT, was_pressed)?;
        }
        for signal in SIGNALS.into_iter().filter(|&it| it != SIGHUP || !is_ignored(it)) {
            flag::register_usize(signal, self.number.clone(), signal as usize)?;
            flag::register(signal, self.has_come.clone())?;
        }
        Ok(())
    }

    /// Collective: whether any rank of `group` has had a signal. All get the same answer, so they
    /// stop after the same step.
    pub fn has_come(&self, group: &Group) -> Result<bool> {
        let mut has_come = [u8::from(self.has_come.load(SeqCst))];
        group.all_reduce(&mut has_come, ReduceOp::Max)?;
        Ok(has_come == [1])
    }

    /// Returns the flag that a caught signal sets. It tells only of this process:
    /// [`Self::has_come`] asks all ranks.
    pub fn flag(&self) -> &AtomicBool {
        &self.has_come
    }

    /// Returns the code to exit with after a signal: 128 plus its number, as a shell expects. A
    /// rank that only heard of another's signal gets the code for SIGTERM.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.number.load(SeqCst) as u8)
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
