//! One topic in each file. A topic's `all` lists its scenarios.

mod atomic_model;
mod addresses;
mod atomics;
mod bad_input;
mod collectives;
mod contexts;
mod connections;
mod counters;
mod datagrams;
mod hybrid;
mod info;
mod matching;
mod messages;
mod multi_recv;
mod naming;
mod ordering;
mod paths;
mod queues;
mod rdma;
mod rdma_faults;
mod rma;
mod sets;
mod triggers;
mod strangers;

pub fn all() -> Vec<crate::harness::Scenario> {
    let mut all = Vec::new();
    all.extend(addresses::all());
    all.extend(atomics::all());
    all.extend(bad_input::all());
    all.extend(collectives::all());
    all.extend(contexts::all());
    all.extend(connections::all());
    all.extend(counters::all());
    all.extend(datagrams::all());
    all.extend(hybrid::all());
    all.extend(info::all());
    all.extend(matching::all());
    all.extend(messages::all());
    all.extend(multi_recv::all());
    all.extend(naming::all());
    all.extend(ordering::all());
    all.extend(paths::all());
    all.extend(queues::all());
    all.extend(rdma::all());
    all.extend(rdma_faults::all());
    all.extend(rma::all());
    all.extend(sets::all());
    all.extend(triggers::all());
    all.extend(strangers::all());
    all
}
