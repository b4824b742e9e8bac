//! The means of measuring: processes, endpoints, traffic and taking turns.

pub mod bare;
pub mod buffer;
pub mod crowd;
pub mod fabric;
pub mod link;
pub mod program;
pub mod team;
pub mod turns;
pub mod work;
