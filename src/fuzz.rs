//! The bodies of the fuzz targets in `fabtests/fuzz`, which need the provider's private parts.

pub use crate::{
    engine::simulation::hostile::records,
    info::address::fuzz as addresses,
    transport::{
        shm::hostile::{frames, greetings},
        tcp::hostile::{handshakes, streams},
        verbs::rdm::fuzz as verbs,
    },
};

#[test]
fn the_corpus_does_no_harm() {
    let targets = [
        ("addresses", addresses as fn(&[u8])),
        ("frames", frames),
        ("greetings", greetings),
        ("handshakes", handshakes),
        ("records", records),
        ("streams", streams),
        ("verbs", verbs),
    ];
    for (name, target) in targets {
        let folder = format!("{}/fabtests/fuzz/corpus/{name}", env!("CARGO_MANIFEST_DIR"));
        let files: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!files.is_empty());
        for file in files {
            println!("{}", file.display());
            target(&std::fs::read(file).unwrap());
        }
    }
}
