//! The ring under loom.
