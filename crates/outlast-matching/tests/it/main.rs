//! Task queues on a real store, with an owner that does no more than keep the rows true.

mod caps;
mod lending;
mod order;
mod polls;
mod rates;
mod rig;
mod sizes;
mod workers;
