//! Checks that no crate has a cycle between its top-level modules.
//!
//! A module depends on another if it names it, or an item that the crate's root re-exports from it,
//! by a path from `crate` or by enough `super`s. A method call names no module, and is not seen.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::tokens::product_tokens;
use crate::{Outcome, root};

/// For each module, those that it depends on, each with a file that shows it.
type Graph = BTreeMap<String, BTreeMap<String, PathBuf>>;

type Read<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

pub(crate) fn check() -> Outcome {
    let crates = root().join("crates").read_dir().map_err(|error| error.to_string())?;
    let mut faults = Vec::new();
    for entry in crates.flatten() {
        let name = entry.file_name().display().to_string();
        let source = entry.path().join("src");
        let top = if source.join("lib.rs").exists() { "lib.rs" } else { "main.rs" };
        let graph = graph(Path::new(top), &|file| fs::read_to_string(source.join(file)))
            .map_err(|error| format!("{name}: {error}"))?;
        faults.extend(cycle(&graph).map(|cycle| format!("{name} has a cycle of modules: {cycle}")));
        if name == "dist-comm" {
            let files = graph.values().filter_map(|needs| needs.get("launch"));
            faults.extend(files.map(|file| format!("{name}: {} uses `launch`", file.display())));
        }
    }
    faults.sort();
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
}

fn graph(top: &Path, read: Read<'_>) -> Result<Graph, String> {
    let text = read(top).map_err(|error| format!("cannot read {}: {error}", top.display()))?;
    let tokens = product_tokens(&text);
    let modules = Vec::from_iter(declared(&tokens));
    let owners = owners(&tokens, &modules);
    let mut graph = Graph::new();
    for module in modules {
        let needs = graph.entry(module.to_owned()).or_default();
        let mut unread = vec![PathBuf::from(module)];
        while let Some(path) = unread.pop() {
            let files = [path.with_extension("rs"), path.join("mod.rs")];
            let found = files.into_iter().find_map(|file| Some((read(&file).ok()?, file)));
            let (text, file) = found.ok_or(format!("cannot read module {}", path.display()))?;
            let tokens = product_tokens(&text);
            unread.extend(declared(&tokens).map(|child| path.join(child)));
            let names = taken_from_root(&tokens, path.iter().count());
            for (name, &owner) in &owners {
                if owner != module && (names.contains(name) || names.contains(&"*")) {
                    needs.entry(owner.to_owned()).or_insert_with(|| file.clone());
                }
            }
        }
    }
    Ok(graph)
}

/// The child modules that have files of their own.
fn declared<'a>(tokens: &[&'a str]) -> impl Iterator<Item = &'a str> {
    tokens.windows(3).filter(|it| it[0] == "mod" && it[2] == ";").map(|it| it[1])
}

/// The module that each name in the crate's root stands for, or was imported from.
fn owners<'a>(tokens: &[&'a str], modules: &[&'a str]) -> BTreeMap<&'a str, &'a str> {
    let mut owners = BTreeMap::new();
    for statement in tokens.split_inclusive(|&token| token == ";") {
        let Some(start) = statement.iter().position(|&token| token == "use") else { continue };
        let path = &statement[start + 1..];
        let first = path.iter().find(|token| !["crate", "self", "::"].contains(token));
        let Some(&module) = first.filter(|first| modules.contains(first)) else { continue };
        let leaves = path.windows(2).filter(|it| [",", "}", ";"].contains(&it[1]));
        let names = leaves.map(|it| it[0]).filter(|name| ![",", "}", "self"].contains(name));
        owners.extend(names.map(|name| (name, module)));
    }
    owners.extend(modules.iter().map(|&module| (module, module)));
    owners
}

/// The names in the crate's root that a file uses, whose module lies `depth` below the root.
fn taken_from_root<'a>(tokens: &[&'a str], depth: usize) -> Vec<&'a str> {
    let mut names = Vec::new();
    // For each open brace, whether it is an inline module's, which takes one more `super`.
    let mut braces = Vec::new();
    for (at, &token) in tokens.iter().enumerate() {
        match token {
            "{" => braces.push(at >= 2 && tokens[at - 2] == "mod"),
            "}" => _ = braces.pop(),
            "crate" if tokens.get(at + 1) == Some(&"::") => names.extend(heads(&tokens[at + 2..])),
            "super" => {
                let depth = depth + braces.iter().filter(|&&is_module| is_module).count();
                if let Some(path) = tokens[at..].strip_prefix(&["super", "::"].repeat(depth)[..]) {
                    names.extend(heads(path));
                }
            }
            _ => {}
        }
    }
    names
}

/// The first segment of the path that `tokens` start with, or of each path in a braced list.
fn heads<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    let mut heads = Vec::new();
    let mut depth = 0;
    for (at, &token) in tokens.iter().enumerate() {
        match token {
            "{" => depth += 1,
            "}" => depth -= 1,
            _ if depth == 0 || depth == 1 && ["{", ","].contains(&tokens[at - 1]) => {
                heads.push(token)
            }
            _ => {}
        }
        if depth == 0 {
            break;
        }
    }
    heads
}

/// A shortest cycle, as each module with the file in which it names the next.
fn cycle(graph: &Graph) -> Option<String> {
    let round_trip = |start: &String| {
        let mut routes = vec![(start, String::new())];
        let mut explored = 0;
        while let Some((module, route)) = routes.get(explored).cloned() {
            explored += 1;
            for (next, file) in &graph[module] {
                let route = format!("{route}{module} ({}) -> ", file.display());
                if next == start {
                    return Some(route + start);
                }
                if routes.iter().all(|(reached, _)| *reached != next) {
                    routes.push((next, route));
                }
            }
        }
        None
    };
    graph.keys().filter_map(round_trip).min_by_key(|cycle| cycle.matches("->").count())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cycle of a crate in which `a` uses `b`, and `b`'s child module is `inner`.
    fn cycle_with(inner: &str) -> Option<String> {
        let files = BTreeMap::from([
            ("lib.rs", "mod a; mod b; #[cfg(test)] mod tests; pub use a::{Other, Old as Thing};"),
            ("a.rs", "use crate::b::Part;"),
            ("b/mod.rs", "mod inner;"),
            ("b/inner.rs", inner),
        ]);
        let read = |file: &Path| {
            let text = files.get(file.to_str().unwrap()).ok_or(io::ErrorKind::NotFound)?;
            Ok(text.to_string())
        };
        cycle(&graph(Path::new("lib.rs"), &read).unwrap())
    }

    #[test]
    fn a_cycle_is_named_through_a_re_export_and_by_any_path() {
        for inner in [
            "use crate::Thing;",
            "use crate::{b::{One, Two}, Thing};",
            "use crate::*;",
            "use super::super::Thing;",
            "mod deeper { use super::super::super::a; }",
            "#[cfg(test)] use std::{fs, io}; fn f<'a>() { g('\"', \"//\", crate::a::h()) }",
            "struct S { #[cfg(test)] count: usize, thing: crate::Thing }",
            "#[cfg(not(test))] use crate::Thing;",
        ] {
            let expected = "a (a.rs) -> b (b/inner.rs) -> a";
            assert_eq!(cycle_with(inner).as_deref(), Some(expected), "{inner}");
        }
    }

    #[test]
    fn comments_strings_tests_and_a_module_s_own_names_do_not_count() {
        for inner in [
            "/// See [`crate::Thing`].\n/* crate::a */",
            r##"const TEXTS: [&str; 2] = ["\" crate::a", r#"" crate::a"#];"##,
            "#[cfg(test)] mod tests { fn f() {} use crate::Thing; }",
            "#[cfg(any(test, fuzzing))] fn f<A, B>(a: [A; 1]) { crate::a::g() }",
            "use super::Thing; use crate::{b::{Other, a}};",
            "mod deeper { use super::super::Thing; }",
        ] {
            assert_eq!(cycle_with(inner), None, "{inner}");
        }
    }
}
