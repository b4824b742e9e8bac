//! Whether libfabric loads, finds the provider, gets an answer from it, and knows the variables that are set.

use std::{
    env,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{prefix, read};
use crate::{
    Subject,
    report::Finding,
    sys::library::{Library, Parameters, try_loading},
};

pub fn check(subject: &Subject) -> Vec<Finding> {
    let library = match Library::open(&subject.libfabric) {
        Ok(library) => library,
        Err(error) => {
            let cure = "install libfabric 1.17 or later (Debian: libfabric1), or name its file with --libfabric";
            return vec![Finding::failed("libfabric", error, cure)];
        }
    };
    let (version, path, parameters) = (library.version(), library.path(), library.parameters());
    let found = Finding::ok("libfabric", format!("{version} at {}", path.display()));
    let mut findings = vec![found.with(json!({"version": version, "path": path.to_string_lossy()}))];
    let (provider, folders) = (&subject.provider, folders(&parameters));
    let files: Vec<_> = folders.iter().flat_map(|folder| files_in(folder, provider)).collect();
    // Upstream's providers of the same names lack this parameter.
    if parameters.contains_key(&(prefix(provider) + "UNEXPECTED_BUDGET")) {
        findings.push(loaded(library, provider, &files));
        findings.extend(unknown_variables(provider, &parameters));
    } else {
        findings.push(missing(provider, &folders, &files));
    }
    findings
}

/// Where libfabric looks for providers. Only its help text tells the folder that it was built with.
fn folders(parameters: &Parameters) -> Vec<PathBuf> {
    let given = env::var("FI_PROVIDER_PATH").unwrap_or_default();
    let entries: Vec<_> = given.trim_start_matches('@').split(':').filter(|entry| !entry.is_empty()).collect();
    let default =
        parameters.get("FI_PROVIDER_PATH").and_then(|help| help.rsplit_once("(default: ")?.1.strip_suffix(')'));
    let default = default.filter(|_| entries.iter().all(|entry| entry.starts_with('+'))).map(|list| list.split(':'));
    entries
        .iter()
        .map(|entry| entry.trim_start_matches('+'))
        .chain(default.into_iter().flatten())
        .map(Into::into)
        .collect()
}

fn files_in(folder: &Path, provider: &str) -> Vec<PathBuf> {
    let names = [format!("lib{provider}-fi.so"), format!("lib{provider}_fi.so")];
    let files = names.iter().map(|name| if folder.ends_with(name) { folder.into() } else { folder.join(name) });
    files.filter(|file| file.symlink_metadata().is_ok()).collect()
}

fn missing(provider: &str, folders: &[PathBuf], files: &[PathBuf]) -> Finding {
    let Some(file) = files.first() else {
        let list = folders.iter().map(|folder| folder.to_string_lossy()).collect::<Vec<_>>().join(", ");
        let name = format!("lib{provider}-fi.so");
        let beside = env::current_exe().ok().and_then(|tool| Some(tool.parent()?.parent()?.join("lib/libfabric")));
        let cure = match beside.filter(|folder| folder.join(&name).exists()) {
            Some(folder) => format!("export FI_PROVIDER_PATH={}", folder.display()),
            None => format!("install Weft, or set FI_PROVIDER_PATH to the folder that holds {name}"),
        };
        return Finding::failed("provider", format!("there is no {name} where libfabric looks: {list}"), cure);
    };
    match try_loading(file, "fi_prov_ini") {
        Err(error) => Finding::failed("provider", error, "build Weft again on this machine, and reinstall it"),
        Ok(()) => Finding::failed(
            "provider",
            format!("{} loads, but does not give libfabric Weft's {provider}", file.display()),
            "make it a copy of Weft's library, not a link to it",
        ),
    }
}

/// Whether `FI_PROVIDER` lets a provider answer.
fn is_allowed(list: &str, provider: &str) -> bool {
    let is_named = list.trim_start_matches('^').split(',').any(|name| name.eq_ignore_ascii_case(provider));
    list.is_empty() || is_named != list.starts_with('^')
}

fn loaded(library: Library, provider: &str, files: &[PathBuf]) -> Finding {
    let (list, choose) = (env::var("FI_PROVIDER").unwrap_or_default(), format!("export FI_PROVIDER={provider}"));
    if !is_allowed(&list, provider) {
        return Finding::failed("provider", format!("{provider} is loaded, but FI_PROVIDER={list} hides it"), choose);
    }
    let [domain, version] = match library.describe(provider) {
        Ok(description) => description,
        Err(error) => {
            let cure = format!("for the reason, run FI_LOG_LEVEL=info FI_LOG_PROV={provider} fi_info -p {provider}");
            return Finding::failed("provider", format!("{provider} is loaded, but offers nothing: {error}"), cure);
        }
    };
    let maps = read("/proc/self/maps");
    let is_mapped = |file: &&PathBuf| file.canonicalize().is_ok_and(|file| maps.contains(&*file.to_string_lossy()));
    let file = files.iter().find(is_mapped).map(|file| file.to_string_lossy());
    let summary = format!("{provider} {version} from {}, domain {domain}", file.as_deref().unwrap_or("a renamed file"));
    let finding = if provider.starts_with("weft") && (list.is_empty() || list.starts_with('^')) {
        Finding::warning("provider", summary + "; a program that does not name it may get another", choose)
    } else {
        Finding::ok("provider", summary)
    };
    finding.with(json!({"name": provider, "version": version, "file": file, "domain": domain}))
}

/// Variables that look like Weft's and do not reach this provider.
fn unknown_variables(provider: &str, parameters: &Parameters) -> Vec<Finding> {
    let examine = |variable: String| {
        let (owner, name) = ["weft_shm", "weft_verbs", "weft", provider]
            .into_iter()
            .find_map(|owner| Some((owner, variable.strip_prefix(&prefix(owner))?)))?;
        let own = prefix(provider) + name;
        let (summary, cure) = match parameters.contains_key(&own) {
            true if env::var_os(&own).is_some() => return None,
            true => (format!("{variable} is for {owner}, not for {provider}"), format!("set {own}")),
            false if owner != provider && parameters.contains_key(&variable) => return None,
            false => (format!("{variable} is not a parameter of Weft"), format!("see fi_info -g {provider}")),
        };
        Some(Finding::warning("parameters", summary, cure))
    };
    env::vars_os().filter_map(|(variable, _)| examine(variable.into_string().ok()?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_providers_includes_or_excludes() {
        for (list, allowed) in [("", true), ("tcp,WEFT", true), ("weft_shm", false), ("^tcp", true), ("^a,weft", false)]
        {
            assert_eq!(is_allowed(list, "weft"), allowed, "{list}");
        }
    }
}
