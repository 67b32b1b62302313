//! The manual's commands and links: `cargo xtask test --manual`, and a part of `cargo xtask lint`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Outcome, cargo, command, io, prepend, root, run, target};

/// The comment before a block that cannot run on any one machine. It goes on to say why.
const NEEDS: &str = "<!-- needs:";
const SECONDS_PER_PAGE: u32 = 1800;

fn read(path: &Path) -> Result<String, String> {
    io(path, fs::read_to_string(path))
}

/// The README, the changelog and every page of `docs`, in the checkout at `folder`.
fn pages(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let entries = folder.join("docs").read_dir().map_err(|error| format!("docs: {error}"))?;
    let mut pages = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| folder.join(name)));
    pages.sort();
    Ok(pages)
}

/// The lines outside blocks of code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    let mut is_code = false;
    page.lines().filter(move |line| {
        is_code ^= line.trim_start().starts_with("```");
        !is_code
    })
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    title.chars().filter(|&it| it.is_alphanumeric() || it == '-' || it == '_').collect()
}

/// Every link within the project leads to a file, and to a heading if it names one.
pub(crate) fn check_links() -> Outcome {
    let mut broken = Vec::new();
    for path in pages(root())? {
        let page = read(&path)?;
        let links = prose(&page).flat_map(|line| line.split("](").skip(1));
        for link in links.filter_map(|rest| rest.split(')').next()).filter(|it| !it.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = |text: String| {
                prose(&text).any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !file.exists() || !heading.is_empty() && !read(&file).is_ok_and(has_heading) {
                broken.push(format!("{} links to {link}, which does not exist", path.display()));
            }
        }
    }
    if broken.is_empty() { Ok(()) } else { Err(broken.join("\n")) }
}

/// A page's `sh` blocks as one script, and what those that are left out need.
fn script(page: &str) -> (String, Vec<&str>) {
    let mut script = String::new();
    let mut needs = Vec::new();
    let mut previous = "";
    let mut lines = page.lines();
    while let Some(line) = lines.next() {
        if line == "```sh" {
            let block = Vec::from_iter(lines.by_ref().take_while(|&line| line != "```"));
            match previous.strip_prefix(NEEDS) {
                Some(need) => needs.push(need.trim_end_matches("-->").trim()),
                None => script += &(block.join("\n") + "\n"),
            }
        }
        previous = line;
    }
    (script, needs)
}

/// Runs the commands of each page, or of the one that is named, in a fresh clone of the last commit.
pub(crate) fn test(only: Option<&str>) -> Outcome {
    let scratch = std::env::temp_dir().join(format!("distkit-manual-{}", std::process::id()));
    let clone = scratch.join("distkit");
    run(command("git", "clone --quiet .").arg(&clone))?;
    // A folder of its own, since cargo would take the clone's crates for the checkout's. It is kept,
    // so that other people's crates are built only once.
    let builds = target().join("manual");
    let mut build = cargo("build --release -p dist-cli");
    run(build.current_dir(&clone).env("CARGO_TARGET_DIR", &builds))?;
    let mut failures = Vec::new();
    let mut pages = pages(&clone)?;
    pages.retain(|page| only.is_none_or(|name| page.file_stem().is_some_and(|stem| stem == name)));
    if pages.is_empty() {
        failures.push(format!("there is no page `{}`", only.unwrap_or_default()));
    }
    for page in pages {
        let name = page.strip_prefix(&clone).unwrap_or(&page).display();
        let text = read(&page)?;
        let (script, needs) = script(&text);
        needs.iter().for_each(|need| eprintln!("{name}: a block was NOT run; it needs {need}"));
        let file = scratch.join(page.with_extension("sh").file_name().unwrap_or_default());
        io(&file, fs::write(&file, script))?;
        let mut shell = command("timeout", &format!("{SECONDS_PER_PAGE} bash -e -x"));
        shell.arg(file).current_dir(&clone).stdin(std::process::Stdio::null());
        prepend(&mut shell, "PATH", &[builds.join("release")])?;
        // What a page installs must not replace the user's own.
        shell.env("CARGO_TARGET_DIR", &builds).env("CARGO_INSTALL_ROOT", &scratch);
        failures.extend(run(&mut shell).err().map(|error| format!("{name}: {error}")));
        run(command("git", "clean -d -x --force --quiet").current_dir(&clone))?;
    }
    io(&scratch, fs::remove_dir_all(&scratch))?;
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shell_blocks_with_no_need_are_run() {
        let page = "```sh\none\n```\n```text\nno\n```\n<!-- needs: a GPU -->\n```sh\ntwo\n```\n\
                    ```sh\nthree\n```";
        assert_eq!(script(page), ("one\nthree\n".into(), vec!["a GPU"]));
    }

    #[test]
    fn anchors_drop_punctuation() {
        assert_eq!(
            anchor("## The cost of `same_bits`, all-told"),
            "the-cost-of-same_bits-all-told"
        );
    }
}
