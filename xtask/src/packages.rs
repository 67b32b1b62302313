//! Checks the crates as users get them: alone, from a git URL, and from `cargo package`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, PRODUCT, cargo, command, io, root, run, target};

/// Each library, with the others that it may bring along under its default features.
const LIBRARIES: [(&str, &str); 14] = [
    ("core", ""),
    ("comm", "core"),
    ("amp", "core"),
    ("compress", "core"),
    ("ckpt", "core"),
    ("log", "core"),
    ("hf", "core"),
    ("data", "core hf log"),
    ("nn", "core"),
    ("pipeline", "amp comm core"),
    ("train", "amp comm core nn"),
    ("candle", "amp comm compress core nn pipeline train"),
    ("burn", "amp comm compress core nn pipeline train"),
    ("recipes", "amp ckpt comm compress core data hf log nn pipeline train"),
];

/// Other people's crates, with the only libraries through which each may come.
const CONFINED: [(&str, &str); 14] = [
    ("burn", "burn"),
    ("candle-core", "candle"),
    ("tokenizers", "candle hf"),
    ("socket2", "comm"),
    ("rustls", "comm hf"),
    ("zstd", "ckpt data"),
    ("safetensors", "candle ckpt"),
    ("minijinja", "data"),
    ("parquet", "data"),
    ("ureq", "recipes"),
    ("clap", ""),
    ("cudarc", ""),
    ("mpi", ""),
    ("tokio", ""),
];

/// What the crates' opening examples use besides, as `cargo add` takes it.
const EXTRAS: [(&str, &str); 5] = [
    ("burn::", "burn@0.22 --no-default-features --features std,flex,optim"),
    ("candle_core::", "candle-core@0.11"),
    ("candle_nn::", "candle-nn@0.11"),
    ("serde::", "serde --features derive"),
    ("tempfile::", "tempfile"),
];

fn output(command: &mut Command) -> Result<String, String> {
    let result = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    match result.status.success() {
        true => Ok(String::from_utf8_lossy(&result.stdout).into_owned()),
        false => Err(format!("{command:?}: {}", String::from_utf8_lossy(&result.stderr))),
    }
}

/// No library pulls in what belongs to another. This compiles nothing.
pub(crate) fn check_dependencies() -> Outcome {
    for (library, allowed) in LIBRARIES {
        let tree =
            output(&mut cargo(&format!("tree -p dist-{library} -e normal,build --prefix none")))?;
        let ours = |name: &str| name == library || allowed.split(' ').any(|it| it == name);
        for name in tree.lines().filter_map(|line| line.split(' ').next()) {
            let confined = CONFINED.iter().find(|(confined, _)| *confined == name);
            let welcome = match (name.strip_prefix("dist-"), confined) {
                (Some(sibling), _) => ours(sibling),
                (None, Some((_, through))) => through.split_whitespace().any(ours),
                (None, None) => true,
            };
            if !welcome {
                return Err(format!("dist-{library} pulls in {name}"));
            }
        }
    }
    Ok(())
}

/// The example that opens a crate's documentation, as a program.
fn opening_example(library: &str) -> Result<String, String> {
    let path = root().join(format!("crates/dist-{library}/src/lib.rs"));
    let source = io(&path, fs::read_to_string(&path))?;
    let docs = source.lines().filter_map(|line| line.strip_prefix("//!")).map(str::trim_start);
    let is_text = |line: &&str| !line.starts_with("```");
    let code = docs.skip_while(is_text).skip(1).take_while(is_text);
    let code = Vec::from_iter(code.map(|line| line.strip_prefix("# ").unwrap_or(line))).join("\n");
    if code.is_empty() {
        return Err(format!("{} opens with no example", path.display()));
    }
    Ok(format!("fn main() {{\n(|| {{\n{code}\n}})().unwrap()\n}}\n"))
}

/// A folder outside the checkout, and where the projects in it get our crates.
struct Outside {
    folder: PathBuf,
    /// The unpacked packages. Without them, it is the checkout's last commit.
    packages: Option<PathBuf>,
}

impl Outside {
    fn cargo(&self, words: &str, within: &str) -> Command {
        let mut command = cargo(words);
        command.current_dir(self.folder.join(within));
        // The projects share one unoptimised build of other people's crates.
        command.env("CARGO_TARGET_DIR", target().join("outside"));
        command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
        command.env("CARGO_INCREMENTAL", "0");
        // The packages ask the registry for each other, and it does not have them.
        for (packages, (name, _)) in
            self.packages.iter().flat_map(|it| LIBRARIES.map(|name| (it, name)))
        {
            let path = packages.join(format!("dist-{name}"));
            command.arg("--config").arg(format!("patch.crates-io.dist-{name}.path={path:?}"));
        }
        command
    }

    fn source(&self, name: &str) -> Vec<String> {
        match &self.packages {
            Some(packages) => vec!["--path".into(), packages.join(name).display().to_string()],
            None => vec!["--git".into(), format!("file://{}", root().display()), name.into()],
        }
    }

    fn use_library(&self, library: &str) -> Outcome {
        let (project, program) = (format!("uses-{library}"), opening_example(library)?);
        run(&mut self.cargo(&format!("new --quiet --vcs none {project}"), ""))?;
        let main = self.folder.join(&project).join("src/main.rs");
        io(&main, fs::write(&main, &program))?;
        // dist-recipes' example trains on the text in `src`, and one short program is too little.
        io(&main, fs::copy(root().join("LICENSE"), main.with_file_name("text.txt")))?;
        for (name, _) in LIBRARIES {
            if name == library || program.contains(&format!("dist_{name}::")) {
                run(self
                    .cargo("add --quiet", &project)
                    .args(self.source(&format!("dist-{name}"))))?;
            }
        }
        for (_, words) in EXTRAS.iter().filter(|(used, _)| program.contains(&format!(" {used}"))) {
            run(&mut self.cargo(&format!("add --quiet {words}"), &project))?;
        }
        run(&mut self.cargo("run --quiet", &project))
    }

    fn install_and_train(&self) -> Outcome {
        run(self.cargo("install --quiet --debug --root .", "").args(self.source("dist-cli")))?;
        let words = "train --ranks 2 --steps 2 --batch 4 --micro-batch 2 --layers 1 --width 16 --json --data";
        let report =
            output(command(self.folder.join("bin/distkit"), words).arg(root().join("LICENSE")))?;
        let trained = report.contains("\"steps\":2") && report.contains("weights_hash");
        trained.then_some(()).ok_or(format!("the installed distkit printed {report}"))
    }

    fn check(&self) -> Outcome {
        io(&self.folder, fs::create_dir_all(&self.folder))?;
        LIBRARIES.iter().try_for_each(|(library, _)| self.use_library(library))?;
        self.install_and_train()
    }
}

fn unpack_packages(into: &Path) -> Outcome {
    run(&mut cargo(&format!("package --quiet {PRODUCT} --no-verify")))?;
    for name in LIBRARIES.map(|(name, _)| name).into_iter().chain(["cli"]) {
        let folder = into.join(format!("dist-{name}"));
        io(&folder, fs::create_dir_all(&folder))?;
        let archive =
            target().join(format!("package/dist-{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        run(command("tar", "--strip-components=1 -xzf").arg(archive).arg("-C").arg(folder))?;
    }
    Ok(())
}

/// `cargo install --git` takes what it built of an earlier commit for fresh.
fn forget_our_builds() -> Outcome {
    let fingerprints = target().join("outside/debug/.fingerprint");
    let entries = fingerprints.read_dir().into_iter().flatten().flatten();
    let mut ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("dist-"));
    ours.try_for_each(|entry| io(&entry.path(), fs::remove_dir_all(entry.path())))
}

/// Runs each library's opening example in a new project, and installs and runs the command.
pub(crate) fn check() -> Outcome {
    check_dependencies()?;
    forget_our_builds()?;
    let scratch = std::env::temp_dir().join(format!("distkit-outside-{}", std::process::id()));
    let packages = scratch.join("packages");
    unpack_packages(&packages)?;
    Outside { folder: scratch.join("from-git"), packages: None }.check()?;
    Outside { folder: scratch.join("from-packages"), packages: Some(packages) }.check()?;
    io(&scratch, fs::remove_dir_all(&scratch))
}
