//! The bucket and the key that a path such as `s3://bucket/run/best` names.

use std::path::Path;

/// S3's own limit.
const MAX_KEY_BYTES: usize = 1024;
const MAX_BUCKET_BYTES: usize = 255;

#[derive(Debug, PartialEq)]
pub(super) struct Address<'a> {
    pub(super) bucket: &'a str,
    /// With no slash at either end, and empty for the bucket itself.
    pub(super) key: &'a str,
}

impl<'a> Address<'a> {
    /// The error quotes nothing of the path.
    pub(super) fn parse(path: &'a Path) -> Result<Self, &'static str> {
        let text = path.to_str().and_then(|text| text.strip_prefix("s3://"));
        let text = text.ok_or("it must have the form s3://BUCKET/PATH")?;
        let (bucket, key) = text.split_once('/').unwrap_or((text, ""));
        let key = key.strip_suffix('/').filter(|key| !key.is_empty()).unwrap_or(key);
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let is_odd =
            |name: &str| matches!(name, "" | "." | "..") || name.contains(char::is_control);
        if bucket.contains([':', '@']) || text.contains('?') {
            Err("it cannot hold credentials, a port or a query; set AWS_ACCESS_KEY_ID, \
                 AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL for those")
        } else if is_odd(bucket) || bucket.len() > MAX_BUCKET_BYTES || !bucket.bytes().all(is_plain)
        {
            Err("after s3:// comes a bucket's name, of up to 255 letters, digits, dots and hyphens")
        } else if !key.is_empty() && key.split('/').any(is_odd) {
            Err("its path cannot hold `//`, `.`, `..` or a control character")
        } else if key.len() > MAX_KEY_BYTES {
            Err("its path is longer than 1,024 bytes")
        } else {
            Ok(Self { bucket, key })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_bucket_and_key_or_says_what_is_wrong() {
        let parse = |text| Address::parse(Path::new(text));
        for (text, key) in [("s3://b", ""), ("s3://b/", ""), ("s3://b/a é/c@1/", "a é/c@1")] {
            assert_eq!(parse(text), Ok(Address { bucket: "b", key }));
        }
        let long = format!("s3://b/{}", "k".repeat(1025));
        for (text, expected) in [
            ("s3:/b/k", "the form"),
            ("gs://b/k", "the form"),
            ("s3://", "bucket's name"),
            ("s3://../k", "bucket's name"),
            ("s3://id:sec/ret@b/k", "credentials"),
            ("s3://b/k?X-Amz-Signature=1", "credentials"),
            ("s3://b//", "`//`"),
            ("s3://b//k", "`//`"),
            ("s3://b/../k", "`..`"),
            ("s3://b/k\n", "control"),
            (&long, "1,024"),
        ] {
            assert!(parse(text).unwrap_err().contains(expected), "{text}");
        }
    }
}
