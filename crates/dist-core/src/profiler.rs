use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::ThreadId;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Events kept for a trace; at 48 bytes each, 48 MiB.
const MAX_EVENTS: usize = 1 << 20;

#[derive(Debug)]
struct Event {
    name: &'static str,
    thread: ThreadId,
    start: Instant,
    nanos: u64,
}

#[derive(Debug, Default)]
struct Records {
    totals: BTreeMap<&'static str, (u64, Duration)>,
    tracing: bool,
    events: Vec<Event>,
    dropped_events: u64,
}

#[derive(Debug, Default)]
struct Shared {
    enabled: AtomicBool,
    records: Mutex<Records>,
}

/// A profiler that times named scopes, like `torch.profiler.record_function`. It starts switched
/// off, when a scope costs one atomic load. Clones share their records, across threads.
///
/// ```
/// let profiler = dist_core::Profiler::new();
/// profiler.set_enabled(true);
/// for _ in 0..3 {
///     let _timer = profiler.scope("step");
/// }
/// assert_eq!(profiler.summary().get("step").map(|step| step.count), Some(3));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Profiler(Arc<Shared>);

impl Profiler {
    /// Creates a profiler that records nothing until [`Profiler::set_enabled`] switches it on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Switches the timers on or off.
    pub fn set_enabled(&self, enabled: bool) {
        self.0.enabled.store(enabled, Relaxed);
    }

    /// Sets whether each timed scope is also kept as an event for [`Profiler::trace`], up to 2²⁰ of
    /// them. It is off by default, and has an effect only while the profiler is enabled.
    pub fn set_tracing(&self, tracing: bool) {
        self.0.records.lock().tracing = tracing;
    }

    /// Starts a timer under `name`, which stops when the result is dropped. It records nothing if
    /// the profiler is switched off.
    #[inline]
    pub fn scope(&self, name: &'static str) -> Scope {
        Scope(self.0.enabled.load(Relaxed).then(|| (self.clone(), name, Instant::now())))
    }

    /// Forgets everything recorded so far.
    pub fn clear(&self) {
        let mut records = self.0.records.lock();
        *records = Records { tracing: records.tracing, ..Records::default() };
    }

    /// Returns the count and the total time of the scopes that have ended so far, by name.
    pub fn summary(&self) -> Summary {
        let records = self.0.records.lock();
        let totals = records.totals.iter();
        let mut totals: Vec<_> =
            totals.map(|(&name, &(count, total))| ScopeTotal { name, count, total }).collect();
        totals.sort_by_key(|scope| std::cmp::Reverse(scope.total));
        Summary(totals)
    }

    /// Returns the events that [`Profiler::set_tracing`] has kept so far, as the track of `rank`.
    /// The tracks of several ranks line up by their hosts' wall clocks.
    pub fn trace(&self, rank: usize) -> Trace {
        let records = self.0.records.lock();
        let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut threads = Vec::new();
        let spans = records.events.iter().map(|event| Span {
            name: event.name.to_owned(),
            thread: threads.iter().position(|&id| id == event.thread).unwrap_or_else(|| {
                threads.push(event.thread);
                threads.len() - 1
            }),
            start_nanos: wall.saturating_sub(now - event.start).as_nanos() as u64,
            nanos: event.nanos,
        });
        Trace { rank, spans: spans.collect(), dropped_events: records.dropped_events }
    }

    fn record(&self, name: &'static str, start: Instant) {
        let elapsed = start.elapsed();
        let mut records = self.0.records.lock();
        let (count, total) = records.totals.entry(name).or_default();
        *count += 1;
        *total += elapsed;
        if records.tracing && records.events.len() < MAX_EVENTS {
            let (thread, nanos) = (std::thread::current().id(), elapsed.as_nanos() as u64);
            records.events.push(Event { name, thread, start, nanos });
        } else if records.tracing {
            records.dropped_events += 1;
        }
    }
}

/// A running timer from [`Profiler::scope`], which records its time when it is dropped.
#[derive(Debug)]
#[must_use = "the timer stops when this is dropped"]
pub struct Scope(Option<(Profiler, &'static str, Instant)>);

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        if let Some((profiler, name, start)) = &self.0 {
            profiler.record(name, *start);
        }
    }
}

/// The time spent in the scopes of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScopeTotal {
    /// The name given to [`Profiler::scope`].
    pub name: &'static str,
    /// The number of scopes of this name that have ended.
    pub count: u64,
    /// The total time in the scopes of this name, with that of any scopes nested in them.
    pub total: Duration,
}

impl ScopeTotal {
    /// Returns the mean time of one scope of this name.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.count.max(1) as f64)
    }
}

/// A [`Profiler`]'s totals. It displays as a table.
#[derive(Clone, Debug, Default)]
pub struct Summary(Vec<ScopeTotal>);

impl Summary {
    /// Returns the total of each scope name, from the longest time to the shortest.
    pub fn scopes(&self) -> &[ScopeTotal] {
        &self.0
    }

    /// Returns the total of the scopes called `name`, or `None` if none has been recorded.
    pub fn get(&self, name: &str) -> Option<ScopeTotal> {
        self.0.iter().find(|scope| scope.name == name).copied()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.0.iter().map(|scope| scope.name.len()).fold("scope".len(), usize::max);
        write!(f, "{:width$} {:>9} {:>10} {:>10}", "scope", "count", "total s", "mean ms")?;
        for scope in &self.0 {
            let (total, mean) = (scope.total.as_secs_f64(), scope.mean().as_secs_f64() * 1e3);
            write!(f, "\n{:width$} {:>9} {total:>10.3} {mean:>10.3}", scope.name, scope.count)?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Span {
    name: String,
    thread: usize,
    start_nanos: u64,
    nanos: u64,
}

/// One rank's timed scopes, from [`Profiler::trace`]. It serialises, so that one rank can collect
/// the traces of all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trace {
    rank: usize,
    spans: Vec<Span>,
    dropped_events: u64,
}

impl Trace {
    /// Writes the JSON trace format that Perfetto opens, with one process track per rank.
    pub fn write_perfetto(traces: &[Trace], mut out: impl Write) -> io::Result<()> {
        let spans = traces.iter().flat_map(|trace| &trace.spans);
        let origin = spans.map(|span| span.start_nanos).min().unwrap_or(0);
        let mut separator = "";
        write!(out, "{{\"traceEvents\":[")?;
        for Trace { rank, spans, dropped_events } in traces {
            let title = match dropped_events {
                0 => format!("rank {rank}"),
                _ => format!("rank {rank} (the last {dropped_events} events did not fit)"),
            };
            let track =
                json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": title}});
            write!(out, "{separator}\n{track}")?;
            separator = ",";
            for span in spans {
                let event = json!({
                    "ph": "X", "name": span.name, "pid": rank, "tid": span.thread,
                    "ts": (span.start_nanos - origin) as f64 / 1e3, "dur": span.nanos as f64 / 1e3,
                });
                write!(out, ",\n{event}")?;
            }
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }
}
