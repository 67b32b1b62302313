//! The adapters' shared suite on two burn networks, and what is particular to burn.

#[macro_use]
#[path = "../../../dist-train/tests/adapters/suite.rs"]
mod suite;

#[path = "../../examples/shared/cnn.rs"]
mod cnn;
#[path = "../../examples/shared/gpt.rs"]
mod gpt;
mod nets;
mod particulars;

adapter_tests!(convolutional, crate::nets::Convolutional);
adapter_tests!(transformer, crate::nets::Transformer);
