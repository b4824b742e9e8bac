//! The means of measuring: processes, endpoints, traffic and taking turns.

pub mod bare;
pub mod buffer;
pub mod crowd;
pub mod entrant;
pub mod fabric;
pub mod link;
pub mod port;
pub mod program;
pub mod team;
pub mod threads;
pub mod turns;
pub mod ucx;
pub mod work;
