//! The adapters' shared suite on two burn networks, and what is particular to burn.

#[macro_use]
#[path = "../../../dist-train/tests/adapters/suite.rs"]
mod suite;
#[path = "../../../dist-train/tests/adapters/memory.rs"]
mod memory;
#[path = "../../../dist-train/tests/adapters/processes.rs"]
mod processes;

#[path = "../../examples/shared/cnn.rs"]
mod cnn;
#[path = "../../examples/shared/gpt.rs"]
mod gpt;
mod nets;
mod particulars;
mod wgpu;

adapter_tests!(convolutional, crate::nets::Convolutional);
adapter_tests!(transformer, crate::nets::Transformer);
adapter_tests!(in_burns_tensors, crate::nets::Transformer<crate::nets::BurnsTensors>, on its device);
