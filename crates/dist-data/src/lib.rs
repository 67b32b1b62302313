//! Files to samples: formats, tokens, chat templates, masks and shuffling.
#![forbid(unsafe_code)]
