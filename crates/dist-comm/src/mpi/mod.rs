//! The MPI back end.
