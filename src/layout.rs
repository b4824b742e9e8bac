//! Tests that read the sources, and check which module imports which.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    iter::Peekable,
    path::Path,
};

/// In these folders of `src/`, at any depth, siblings do not import each other in a circle.
const WITHOUT_CIRCLES: &[&str] = &["endpoint", "engine", "transport"];
/// These folders name none of the transports that `transport/routes.rs` lists.
const WITHOUT_TRANSPORTS: &[&str] = &["abi", "engine"];

/// A path from the crate's root, such as `["transport", "shm", "Shm"]`.
type ItemPath = Vec<String>;
/// Each module, with the paths that it names.
type Imports = BTreeMap<ItemPath, Vec<ItemPath>>;

/// Words, and each other character by itself. Comments and a closing module of tests are left out.
fn tokens(source: &str) -> impl Iterator<Item = &str> {
    let is_other = |c: char| !c.is_alphanumeric() && c != '_';
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let pieces = code.lines().flat_map(move |line| line.split("//").next().unwrap().split_inclusive(is_other));
    let split = pieces.flat_map(move |piece| <[_; 2]>::from(piece.split_at(piece.trim_end_matches(is_other).len())));
    split.filter(|token| !token.trim().is_empty())
}

/// Reads the rest of a path that starts with `path`, through any `{groups}`.
fn read_tree<'a>(mut path: ItemPath, tokens: &mut Peekable<impl Iterator<Item = &'a str>>, found: &mut Vec<ItemPath>) {
    while tokens.next_if_eq(&":").is_some() && tokens.next_if_eq(&":").is_some() {
        match tokens.next() {
            Some("super") => _ = path.pop(),
            Some("{") => {
                while let Some(word) = tokens.next().filter(|&token| token != "}") {
                    if word != "," {
                        read_tree([&path[..], &[word.into()]].concat(), tokens, found);
                    }
                }
                return;
            }
            word => path.extend(word.map(String::from)),
        }
    }
    found.push(path);
}

fn imports_of(sources: &BTreeMap<ItemPath, String>) -> Imports {
    let named = |(module, source): (&ItemPath, &String)| {
        let (mut tokens, mut found) = (tokens(source).peekable(), Vec::new());
        while let Some(token) = tokens.next() {
            let start = match token {
                "crate" => Vec::new(),
                "super" => module[..module.len() - 1].to_vec(),
                child => [&module[..], &[child.into()]].concat(),
            };
            if tokens.peek() == Some(&":") && (start.is_empty() || token == "super" || sources.contains_key(&start)) {
                read_tree(start, &mut tokens, &mut found);
            }
        }
        (module.clone(), found)
    };
    sources.iter().map(named).collect()
}

fn read_folder(module: ItemPath, sources: &mut BTreeMap<ItemPath, String>) {
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module.join("/")).read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let child = if name == "mod" { module.clone() } else { [&module[..], &[name.into()]].concat() };
        if name == "simulation" {
            // It is one test, and no part of the library.
        } else if path.is_dir() {
            read_folder(child, sources);
        } else {
            sources.insert(child, fs::read_to_string(path).unwrap());
        }
    }
}

fn imports_in(folder: &str) -> Imports {
    let mut sources = BTreeMap::new();
    read_folder(vec![folder.into()], &mut sources);
    imports_of(&sources)
}

/// The imports between siblings that are part of a circle, or lead from one circle to another. A folder imports what
/// any of its files does, and a name that the parent has from a sibling counts as that sibling's.
fn circles(imports: &Imports) -> BTreeSet<(String, String)> {
    let mut edges = BTreeSet::new();
    for (module, path) in imports.iter().flat_map(|(module, paths)| paths.iter().map(move |path| (module, path))) {
        let Some(depth) = module.iter().zip(path).position(|(ours, theirs)| ours != theirs) else { continue };
        let is_source = |named: &&ItemPath| named.starts_with(&path[..depth]) && named.last() == path.get(depth);
        let passed_on = imports.get(&path[..depth]).and_then(|named| named.iter().find(is_source));
        let target = passed_on.filter(|_| !imports.contains_key(&path[..=depth])).unwrap_or(path);
        edges.insert((module[..=depth].join("/"), target[..=depth].join("/")));
    }
    loop {
        let (from, to): (BTreeSet<_>, BTreeSet<_>) = edges.iter().filter(|edge| edge.0 != edge.1).cloned().unzip();
        let count = edges.len();
        edges.retain(|edge| edge.0 != edge.1 && to.contains(&edge.0) && from.contains(&edge.1));
        if edges.len() == count {
            return edges;
        }
    }
}

#[test]
fn siblings_do_not_import_each_other_in_a_circle() {
    for folder in WITHOUT_CIRCLES {
        assert_eq!(circles(&imports_in(folder)), BTreeSet::new());
    }
}

#[test]
fn upper_layers_name_no_transport() {
    let below = imports_in("transport");
    let listed = below[&["transport", "routes"].map(String::from)[..]].iter().filter(|path| path.len() > 2);
    let is_folder = |name: &&[String]| below.keys().any(|module| module.len() > 2 && module.starts_with(name));
    let transports: Vec<_> = listed.map(|path| &path[..2]).filter(is_folder).collect();
    assert!(transports.len() >= 2, "the list of transports has moved");
    for (module, paths) in WITHOUT_TRANSPORTS.iter().flat_map(|folder| imports_in(folder)) {
        let named = paths.iter().find(|path| transports.iter().any(|transport| path.starts_with(transport)));
        assert_eq!(named, None, "in {}", module.join("/"));
    }
}

#[test]
fn a_circle_is_found_through_groups_folders_and_the_parent() {
    let circle = |last: &str| {
        let sources = [
            ("top", "pub use first::Passed;"),
            ("top/first", "use super::{other::{A, B as C}, second::{self, D}};"),
            ("top/second", ""),
            ("top/second/inner", "fn f() { crate::top::third::g() }"),
            ("top/third", last),
        ];
        let sources = sources.map(|(module, source)| (module.split('/').map(String::from).collect(), source.into()));
        circles(&imports_of(&sources.into())).len()
    };
    assert_eq!((circle("use super::Passed;"), circle("use super::Own; // super::first")), (3, 0));
}
