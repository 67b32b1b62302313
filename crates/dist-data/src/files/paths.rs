//! Where a path leads, however it is spelled or linked, and whether checkpoints lie there.

use std::path::{Component, Path, PathBuf};

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// Returns `path` made absolute, with no links, `.` or `..`. Unlike with `canonicalize`, it need
/// not exist, and neither need what a link points to: writing through that link would create it.
pub fn resolve(path: &Path) -> PathBuf {
    let mut links_left = MAX_LINKS;
    follow(std::env::current_dir().unwrap_or_default(), path, &mut links_left)
}

fn follow(mut real: PathBuf, path: &Path, links_left: &mut usize) -> PathBuf {
    for component in path.components() {
        if component == Component::ParentDir {
            real.pop();
            continue;
        }
        let next = real.join(component);
        real = match (next.canonicalize(), next.read_link()) {
            (Ok(existing), _) => existing,
            (_, Ok(target)) if *links_left > 0 => {
                *links_left -= 1;
                follow(real, &target, links_left)
            }
            _ => next,
        };
    }
    real
}

/// Returns whether `name` is that of a step in a folder of checkpoints: `step-` and at least eight
/// digits.
pub fn is_step_name(name: &str) -> bool {
    name.strip_prefix("step-").is_some_and(|step| step.len() >= 8 && step.parse::<u64>().is_ok())
}

/// Returns whether `folder` is one step's checkpoint, under any name, which is so if it has a
/// `manifest.dkpt`.
pub fn holds_step(folder: &Path) -> bool {
    folder.join("manifest.dkpt").exists()
}
