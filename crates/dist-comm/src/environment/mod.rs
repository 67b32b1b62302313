//! What a launcher tells a rank.
