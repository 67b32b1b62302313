use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, Iv, MessageDecrypter, MessageEncrypter, Tls13AeadAlgorithm, UnsupportedOperationError,
};
use rustls::{ConnectionTrafficSecrets, SupportedCipherSuite, Tls13CipherSuite};
use socket2::{Domain, Type};

use super::*;

/// The two ends of a session that is ready for data.
fn established(cipher: &SupportedCipherSuite) -> [(Session, Socket); 2] {
    let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    [&near, &far].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let establish = |role, socket| {
        let mut session = Session::of(setup::start(role, cipher).unwrap());
        let start = std::time::Instant::now();
        session.establish(&socket, Deadline::When(&|| start.elapsed().as_secs() > 60)).unwrap();
        (session, socket)
    };
    std::thread::scope(|scope| {
        let acceptor = scope.spawn(|| establish(Role::Acceptor, far));
        [establish(Role::Dialler, near), acceptor.join().unwrap()]
    })
}

fn message(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn all_that_counts_as_written_can_be_read_with_no_more_help_from_the_writer() {
    let [(mut writer, near), (mut reader, far)] = established(setup::CIPHER);
    let sent = message(4 << 20);
    let mut received = vec![0; sent.len()];
    let mut written = 0;
    let mut read = 0;
    while written < sent.len() {
        // Until the socket is full, which leaves records waiting in the session.
        while let count @ 1.. = writer.write(&near, &[IoSlice::new(&sent[written..])]).unwrap() {
            written += count;
        }
        while read < sent.len()
            && let count @ 1.. = reader.read(&far, &mut received[read..]).unwrap()
        {
            read += count;
        }
        assert!(read >= written, "{written} bytes count as written, and only {read} arrived");
    }
    assert!(received == sent);
}

#[test]
fn bytes_that_poll_cannot_see_are_reported_and_outlast_the_end_of_the_stream() {
    let [(mut writer, near), (mut reader, far)] = established(setup::CIPHER);
    assert_eq!(writer.write(&near, &[IoSlice::new(b"ab"), IoSlice::new(b"c")]).unwrap(), 3);
    drop(near);
    assert_eq!(reader.read(&far, &mut [0]).unwrap(), 1);
    assert!(reader.holds_unread_bytes());
    assert_eq!(reader.read(&far, &mut [0; 8]).unwrap(), 2);
    assert!(!reader.holds_unread_bytes());
    assert_eq!(reader.read(&far, &mut [0]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn records_that_came_together_are_reported_until_the_last_is_read() {
    let [(mut writer, near), (mut reader, far)] = established(setup::CIPHER);
    let sent = message(6_000);
    for record in sent.chunks(2_000) {
        assert_eq!(writer.write(&near, &[IoSlice::new(record)]).unwrap(), 2_000);
    }
    for (number, record) in sent.chunks(2_000).enumerate() {
        let mut received = [0; 2_000];
        assert_eq!(reader.read(&far, &mut received).unwrap(), 2_000);
        assert!(received == record);
        assert_eq!(reader.holds_unread_bytes(), number < 2);
    }
}

#[test]
fn a_replayed_record_ends_the_session_on_both_sides() {
    let [(mut writer, near), (mut reader, far)] = established(setup::CIPHER);
    writer.write(&near, &[IoSlice::new(b"once")]).unwrap();
    let mut record = [0; 64];
    let len = (&far).read(&mut record).unwrap();
    near.send(&record[..len].repeat(2)).unwrap();
    for _ in 0..2 {
        let error = reader.read(&far, &mut [0; 8]).unwrap_err().to_string();
        assert!(error.starts_with("data from it was changed in transit"), "{error}");
    }
    let error = writer.read(&near, &mut [0]).unwrap_err().to_string();
    assert!(error.starts_with("data to it was changed in transit"), "{error}");
}

/// A cipher that counts the keys that it is given to encrypt with.
struct Counting(&'static dyn Tls13AeadAlgorithm, AtomicUsize);

impl Tls13AeadAlgorithm for Counting {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.1.fetch_add(1, Relaxed);
        self.0.encrypter(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        self.0.decrypter(key, iv)
    }

    fn key_len(&self) -> usize {
        self.0.key_len()
    }

    fn extract_keys(
        &self,
        key: AeadKey,
        iv: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        self.0.extract_keys(key, iv)
    }
}

/// The real limit takes 256 GiB to reach, so this lowers it. As on a link of a ring, one end never
/// writes, and so never answers the requests for new keys.
#[test]
fn a_long_stream_goes_on_under_new_keys() {
    const RECORDS_PER_KEY: u64 = 10;
    let real = setup::CIPHER.tls13().unwrap();
    assert!(real.common.confidentiality_limit <= 1 << 24);
    let counting = &*Box::leak(Box::new(Counting(real.aead_alg, 0.into())));
    let common = CipherSuiteCommon { confidentiality_limit: RECORDS_PER_KEY, ..real.common };
    let cipher = Box::leak(Box::new(Tls13CipherSuite { common, aead_alg: counting, ..*real }));
    let [(mut writer, near), (mut reader, far)] = established(&SupportedCipherSuite::Tls13(cipher));

    // Three records each time.
    let sent = message(40_000);
    for _ in 0..300 {
        let mut received = vec![0; sent.len()];
        assert_eq!(writer.write(&near, &[IoSlice::new(&sent)]).unwrap(), sent.len());
        assert_eq!(reader.read(&far, &mut received).unwrap(), sent.len());
        assert!(received == sent);
    }
    assert!(counting.1.load(Relaxed) as u64 >= 900 / RECORDS_PER_KEY);
    assert_eq!(reader.write(&far, &[IoSlice::new(b"back")]).unwrap(), 4);
    assert_eq!(writer.read(&near, &mut [0; 8]).unwrap(), 4);
}
