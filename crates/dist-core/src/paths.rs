//! Names paths in errors, and tells a URL from a path. To the system, `s3://bucket/run` is a path in
//! a folder named `s3:`.

use std::fmt::Display;
use std::path::Path;

use crate::{Error, Result};

/// Returns a function for `map_err` that puts `path` in front of an I/O error.
pub fn at_path(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::invalid(path.display(), error)
}

/// Returns the scheme of a path that is a URL, such as `s3` for `s3://bucket/run`, or else `None`.
/// `s3:/bucket` and `s3:bucket` count as URLs too, since they are far more often mistakes for one
/// than names of files. Write `./s3:bucket` for such a file.
pub fn url_scheme(path: &Path) -> Option<&str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let (scheme, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b':')?);
    let is_word = scheme.first().is_some_and(u8::is_ascii_alphabetic)
        && scheme.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'+');
    let is_url = is_word && (rest.starts_with(b"://") || scheme.eq_ignore_ascii_case(b"s3"));
    str::from_utf8(scheme).ok().filter(|_| is_url)
}

/// Fails if `path`, which the error calls `what`, is a URL. The error shows only the URL's scheme,
/// since the rest may hold a password.
pub fn require_local(what: impl Display, path: &Path) -> Result<()> {
    url_scheme(path).map_or(Ok(()), |scheme| {
        let reason = format_args!("it must be a path on this host, and cannot be {scheme}://…");
        Err(Error::invalid(what, reason))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_scheme_at_the_very_start_makes_a_url() {
        let scheme = |path: &'static str| url_scheme(Path::new(path));
        for (path, expected) in
            [("s3://b/k", "s3"), ("S3:/b", "S3"), ("s3:", "s3"), ("gs://b", "gs")]
        {
            assert_eq!(scheme(path), Some(expected));
        }
        for path in ["", "run", "./s3://b", "a/s3://b", "run:1/best", "://b", "12:30"] {
            assert_eq!(scheme(path), None, "{path}");
        }
    }
}
