//! The adapters' shared suite on two candle networks, and what is particular to candle.

#[macro_use]
#[path = "../../../dist-train/tests/adapters/suite.rs"]
mod suite;
#[path = "../../../dist-train/tests/adapters/memory.rs"]
mod memory;
#[path = "../../../dist-train/tests/adapters/processes.rs"]
mod processes;

#[path = "../../examples/shared/bert.rs"]
mod bert;
#[path = "../../examples/shared/cnn.rs"]
mod cnn;
#[path = "../../examples/shared/gpt.rs"]
mod gpt;
#[path = "../../examples/shared/llama.rs"]
mod llama;
#[expect(dead_code, reason = "the tests widen the weights themselves, and export none")]
#[path = "../../examples/shared/pretrained.rs"]
mod pretrained;

mod adapters;
mod check;
mod common;
mod gpu;
mod nets;
mod on_device;
mod operations;
mod particulars;
mod passes;
mod plain_llama;
mod pytorch;
mod segments;
mod whole_batch;

adapter_tests!(convolutional, (crate::cnn::Cnn, candle_nn::VarMap));
adapter_tests!(transformer, (crate::gpt::Gpt, candle_nn::VarMap));
adapter_tests!(in_candles_tensors, crate::on_device::Transformer, on its device);
