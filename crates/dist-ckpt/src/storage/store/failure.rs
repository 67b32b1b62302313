//! Says in one line why a request failed.
//!
//! Of a store's answer only the status and the error's code are shown. The rest can quote the
//! request, as S3's does for a bad signature, and with it the key's id and the session's token.

use std::error::Error;
use std::io::{self, ErrorKind};

use object_store::RetryError;
use object_store::client::{HttpError, HttpErrorKind};

const MAX_CODE_BYTES: usize = 64;
const MAX_CAUSE_CHARS: usize = 300;

/// The kind is `NotFound` for a missing object, `AlreadyExists` for a condition that failed, and
/// `ConnectionAborted` for a request that may have been carried out although no answer came.
pub(super) fn explain(label: &str, error: &object_store::Error) -> io::Error {
    let causes = || std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
    let request = causes().find_map(|cause| cause.downcast_ref::<RetryError>());
    let code = request.and_then(RetryError::body).and_then(code_in);
    let transport = causes().find_map(|cause| cause.downcast_ref().map(HttpError::kind));
    let is_unanswered =
        matches!(transport, Some(HttpErrorKind::Timeout | HttpErrorKind::Interrupted));
    let kind = match error {
        _ if is_unanswered => ErrorKind::ConnectionAborted,
        _ if code == Some("NoSuchBucket") => ErrorKind::Other,
        object_store::Error::NotFound { .. } => ErrorKind::NotFound,
        object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. } => {
            ErrorKind::AlreadyExists
        }
        _ => ErrorKind::Other,
    };
    let Some(status) = request.and_then(RetryError::status) else {
        let cause = causes().last().map(ToString::to_string).unwrap_or_default();
        let cause = String::from_iter(cause.chars().take(MAX_CAUSE_CHARS));
        return io::Error::new(kind, format!("{label}: {}", cause.replace(char::is_control, " ")));
    };
    let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
    let advice = match status.as_u16() {
        401 | 403 => "; check the credentials, and what they may do there",
        _ => "",
    };
    io::Error::new(kind, format!("{label} answered {status}{code}{advice}"))
}

/// The word such as `AccessDenied` in an error's XML.
fn code_in(body: &str) -> Option<&str> {
    let (code, _) = body.split_once("<Code>")?.1.split_once("</Code>")?;
    let is_word = code.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.');
    (is_word && code.len() <= MAX_CODE_BYTES).then_some(code)
}
