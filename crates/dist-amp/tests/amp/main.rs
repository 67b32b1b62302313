//! Tests of the loss scaler and of mixed precision, through the public API.

mod mixed;
mod scaler;
