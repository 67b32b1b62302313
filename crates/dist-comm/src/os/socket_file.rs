//! Unix sockets whose addresses are files, for systems that have no other kind.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{geteuid, setsid};
use socket2::{Domain, SockAddr, Socket, Type};

/// No code of ours runs when a process gets SIGKILL. So this script waits, detached, for the
/// process's end of its input to close, and removes the file unless it was sent a line before.
const SWEEPER: &str = r#"
trap '' HUP INT QUIT TERM
exec 3<&0
{ read -r released <&3 || command -p rm -f -- "$1"; } &
"#;

/// Where the socket called `name` lies. `TMPDIR` is passed over: it may differ between the ranks of
/// a job, and be too long for the 104 bytes that macOS allows an address.
pub(super) fn path(name: &str) -> io::Result<PathBuf> {
    // In `/tmp`, another user could take the folder's name first, and so stop every job.
    #[cfg(target_os = "macos")]
    let parent = super::macos::own_temporary_folder()?;
    #[cfg(not(target_os = "macos"))]
    let parent = PathBuf::from("/tmp");
    let folder = parent.join(format!("distkit-{}", geteuid().as_raw()));
    make_private_folder(&folder)?;
    Ok(folder.join(name))
}

/// Anyone may have made the folder first, so one that exists is checked.
fn make_private_folder(folder: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return made,
    }
    let found = fs::symlink_metadata(folder)?;
    if found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    let message = format!("{} must be a folder that only this user can open", folder.display());
    Err(io::Error::new(ErrorKind::PermissionDenied, message))
}

/// A socket's file, which is removed when this is dropped or the process ends.
pub(super) struct SocketFile {
    path: PathBuf,
    /// Absent on a system with no shell.
    sweeper: Option<Socket>,
}

impl SocketFile {
    pub(super) fn bind(socket: &Socket, path: &Path) -> io::Result<Self> {
        let address = SockAddr::unix(path)?;
        if path.exists() {
            if !is_abandoned(&address, socket.r#type()?) {
                return Err(ErrorKind::AddrInUse.into());
            }
            _ = fs::remove_file(path);
        }
        // The sweeper starts first, so that there is no moment at which a kill leaves the file.
        let sweeper = start_sweeper(path).ok();
        match socket.bind(&address) {
            Ok(()) => Ok(Self { path: path.to_owned(), sweeper }),
            Err(error) => {
                sweeper.iter().for_each(release);
                Err(error)
            }
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
        self.sweeper.iter().for_each(release);
    }
}

/// Whether the file is of a process that was killed together with its sweeper.
fn is_abandoned(address: &SockAddr, kind: Type) -> bool {
    let knock = Socket::new(Domain::UNIX, kind, None).and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.connect(address)
    });
    knock.is_err_and(|it| matches!(it.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound))
}

fn start_sweeper(path: &Path) -> io::Result<Socket> {
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", SWEEPER, "distkit-sweeper"]).arg(path).current_dir("/");
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    // With no environment and a session of its own, it is not killed as a part of its rank.
    command.env_clear();
    // SAFETY: between fork and exec, this makes one system call and allocates nothing.
    let mut shell = unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }.spawn()?;
    _ = shell.wait();
    Ok(ours)
}

/// Ends a sweeper and has it remove nothing, since the path may be another socket's by then.
fn release(sweeper: &Socket) {
    _ = sweeper.send_with_flags(b"\n", libc::MSG_NOSIGNAL);
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::os::unix::net::UnixListener;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::os::Listener;

    /// Another test's child shares every descriptor between its fork and its exec.
    #[track_caller]
    fn soon(mut holds: impl FnMut() -> bool) {
        let start = Instant::now();
        while !holds() {
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn a_file_goes_when_its_process_ends_without_dropping_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a socket");
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        let mut file = std::mem::ManuallyDrop::new(SocketFile::bind(&socket, &path).unwrap());
        assert!(path.exists());
        drop((file.sweeper.take(), std::mem::take(&mut file.path)));
        soon(|| !path.exists());
    }

    #[test]
    fn a_dead_sockets_file_is_taken_over_and_a_living_ones_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let address = SockAddr::unix(&path).unwrap();
        let listen = || Listener::new(&address, Type::STREAM);
        let first = UnixListener::bind(&path).unwrap();
        assert_eq!(listen().err().unwrap().kind(), ErrorKind::AddrInUse);
        drop(first);
        assert!(path.exists());
        soon(|| listen().is_ok());
        assert!(!path.exists());
    }

    #[test]
    fn a_folder_that_others_can_open_is_refused_and_so_is_a_link() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("sockets");
        let link = parent.path().join("link");
        make_private_folder(&folder).unwrap();
        make_private_folder(&folder).unwrap();
        symlink(&folder, &link).unwrap();
        assert_eq!(make_private_folder(&link).unwrap_err().kind(), ErrorKind::PermissionDenied);
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        assert_eq!(make_private_folder(&folder).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
}
