//! Gradient compressors with validated wire forms, and error feedback.
