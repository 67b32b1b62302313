//! TensorBoard's file format: protocol buffers, each framed by its length and two checksums.
//!
//! The messages have only the fields that are written here, under TensorFlow's numbers.

use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

/// The status of a `SessionLog` that says that a run starts.
const START: i32 = 1;

#[derive(Message)]
pub(super) struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    /// Were this not optional, a zero would be left out, and the point would be lost.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl Event {
    fn at(step: u64) -> Self {
        let step = i64::try_from(step).unwrap_or(i64::MAX);
        Self { wall_time: seconds_now(), step, ..Self::default() }
    }

    /// The event that every file starts with.
    pub(super) fn version() -> Self {
        Self { file_version: Some("brain.Event:2".to_owned()), ..Self::at(0) }
    }

    /// Tells TensorBoard to forget the points that it has read from `step` on.
    pub(super) fn start(step: u64) -> Self {
        Self { session_log: Some(SessionLog { status: START }), ..Self::at(step) }
    }

    pub(super) fn scalars(step: u64, scalars: &[(&str, f64)]) -> Self {
        let values = scalars
            .iter()
            .map(|&(tag, value)| Value { tag: tag.to_owned(), simple_value: Some(value as f32) })
            .collect();
        Self { summary: Some(Summary { values }), ..Self::at(step) }
    }

    /// The event as a file holds it.
    pub(super) fn record(&self) -> Vec<u8> {
        let data = self.encode_to_vec();
        let length = (data.len() as u64).to_le_bytes();
        [&length[..], &checksum(&length), &data, &checksum(&data)].concat()
    }
}

/// The format's "masked" CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The time since 1970.
pub(super) fn seconds_now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
