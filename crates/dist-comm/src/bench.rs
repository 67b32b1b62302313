//! Timed, verified collectives for checking a cluster.
