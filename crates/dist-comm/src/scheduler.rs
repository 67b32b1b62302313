//! Queues operations by priority.
