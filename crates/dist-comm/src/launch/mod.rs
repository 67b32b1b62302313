//! Starts and supervises ranks.
