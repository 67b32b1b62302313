//! Loss scaling and 16-bit training over f32 master weights.
