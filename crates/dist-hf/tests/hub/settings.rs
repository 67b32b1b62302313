//! The environment variables, given as a list so that no test sets any.

use std::path::Path;
use std::time::Duration;

use dist_hf::hub::Hub;

fn hub(variables: &[(&str, &str)]) -> dist_core::Result<Hub> {
    Hub::from_variables(|wanted| {
        variables.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.into())
    })
}

#[test]
fn the_cache_is_where_python_has_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut variables = vec![("HOME", folder.path().to_str().unwrap())];
    let cases = [
        ("HUGGINGFACE_HUB_CACHE", "", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HUB_CACHE", "~/models", "models"),
    ];
    for (name, value, expected) in cases {
        variables.push((name, value));
        assert_eq!(hub(&variables).unwrap().cache, folder.path().join(Path::new(expected)));
    }
    assert!(hub(&[]).unwrap_err().to_string().contains("HF_HOME"));
}

#[test]
fn the_other_variables_are_read_or_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("token"), "saved\n").unwrap();
    let with = |name, value| hub(&[("HF_HOME", folder.path().to_str().unwrap()), (name, value)]);
    assert_eq!(with("HF_TOKEN", "").unwrap().token.unwrap(), "saved");
    assert_eq!(with("HF_TOKEN", "given").unwrap().token.unwrap(), "given");
    assert_eq!(with("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").unwrap().token, None);
    assert_eq!(with("HF_ENDPOINT", "http://localhost").unwrap().endpoint, "http://localhost");
    assert!(with("HF_HUB_OFFLINE", "True").unwrap().offline);
    let seconds = Duration::from_secs;
    assert_eq!(with("HF_HUB_ETAG_TIMEOUT", "70").unwrap().metadata_timeout, seconds(70));
    assert_eq!(with("HF_HUB_DOWNLOAD_TIMEOUT", "300").unwrap().download_timeout, seconds(300));
    for name in ["HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT"] {
        assert!(with(name, "maybe").unwrap_err().to_string().starts_with(name));
    }
}
