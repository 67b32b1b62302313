//! The adapters' shared suite on two candle networks, and what is particular to candle.

#[macro_use]
#[path = "../../../dist-train/tests/adapters/suite.rs"]
mod suite;

#[path = "../../examples/shared/cnn.rs"]
mod cnn;
#[path = "../../examples/shared/gpt.rs"]
mod gpt;
mod nets;
mod particulars;

adapter_tests!(convolutional, (crate::cnn::Cnn, candle_nn::VarMap));
adapter_tests!(transformer, (crate::gpt::Gpt, candle_nn::VarMap));
