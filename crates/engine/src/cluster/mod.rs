//! A node's role among the nodes that share a PostgreSQL database.

mod leadership;
mod membership;

pub use self::{
    leadership::Leadership,
    membership::{ClusterEvent, Membership},
};
