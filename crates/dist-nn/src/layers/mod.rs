mod activation;
pub(crate) mod attention;
mod containers;
mod conv;
#[cfg_attr(not(feature = "comm"), path = "uncut.rs")]
mod cut;
pub(crate) mod dropout;
mod embedding;
mod flatten;
mod linear;
pub(crate) mod llama;
mod lora;
mod norm;
mod pool;
mod window;

pub use activation::{ErfGelu, Gelu, Relu};
pub(crate) use attention::CachedAttention;
pub use attention::CausalAttention;
pub use containers::{Residual, Sequential};
pub use conv::Conv2d;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use flatten::Flatten;
pub use linear::Linear;
pub use lora::Lora;
pub use norm::LayerNorm;
pub use pool::Pool2d;
