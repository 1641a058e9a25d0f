//! The verdicts on ordered pairs of GPUs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuda_safe::internal::{Interrupt, lock};
use cuda_safe::log_at;
use log::Level;

use super::{Class, Finding, Link, Probe, ProbeResult, Proof, Route, RouteKind, Verdict};
use crate::error::Result;

/// What is known of each link. At most one proof of a link runs at a time.
#[derive(Default)]
pub(crate) struct VerdictCache(Mutex<BTreeMap<Link, Record>>);

#[derive(Default)]
struct Record {
    /// Until its result is final.
    proof: Option<Arc<Proof>>,
    /// The last answer, which has been logged.
    route: Option<Arc<Route>>,
    /// Whether that answer is a verdict: not late, and not inconclusive.
    is_verdict: bool,
}

impl VerdictCache {
    /// The remembered answer, or a new one from `probe`. Until that has ended, it is "staged".
    pub(crate) fn get_or_prove(
        &self,
        link: Link,
        (deadline, interrupt): (Duration, Interrupt<'_>),
        probe: impl FnOnce() -> Result<Probe>,
    ) -> Result<Arc<Route>> {
        let settled = |record: &Record| {
            let is_final = record.is_verdict && record.proof.is_none();
            record.route.clone().filter(|_| is_final)
        };
        if let Some(route) = lock(&self.0).get(&link).and_then(settled) {
            return Ok(route);
        }
        let probe = probe()?;
        let mut records = lock(&self.0);
        let record = records.entry(link).or_default();
        if let Some(route) = settled(record) {
            return Ok(route);
        }
        let proof = Arc::clone(record.proof.get_or_insert_with(|| Proof::start(probe)));
        drop(records);
        let result = proof.wait(deadline, interrupt)?;
        Ok(self.note(link, &proof, result))
    }

    fn note(&self, link: Link, proof: &Arc<Proof>, result: Option<ProbeResult>) -> Arc<Route> {
        let (kind, finding, level) = match result {
            Some(ProbeResult::Works) => (RouteKind::Direct, Finding::Works, Level::Debug),
            Some(ProbeResult::Absent(_)) => (RouteKind::Staged, Finding::Missing, Level::Info),
            Some(ProbeResult::Broken(_) | ProbeResult::Hung) => {
                (RouteKind::Staged, Finding::Broken, Level::Warn)
            }
            Some(ProbeResult::Inconclusive(_)) => {
                (RouteKind::Staged, Finding::Undecided, Level::Warn)
            }
            None => (RouteKind::Staged, Finding::Undecided, Level::Info),
        };
        let late = || "the check of peer access is still waiting for a busy GPU".into();
        let reason = result.as_ref().map_or_else(late, ProbeResult::reason);
        let route = Arc::new(Route {
            kind,
            reason,
            finding,
        });
        let mut records = lock(&self.0);
        // Another thread may have noted the end of this proof, or cleared it.
        let is_this = |it: &Arc<Proof>| Arc::ptr_eq(it, proof);
        let is_current = |record: &&mut Record| record.proof.as_ref().is_some_and(is_this);
        let Some(record) = records.get_mut(&link).filter(is_current) else {
            return route;
        };
        record.is_verdict = !matches!(result, None | Some(ProbeResult::Inconclusive(_)));
        if !matches!(result, None | Some(ProbeResult::Hung)) {
            record.proof = None;
        }
        let is_news = record.route.replace(Arc::clone(&route)).as_ref() != Some(&route);
        // A logger may take other locks, such as Python's.
        drop(records);
        if is_news {
            let (Link { src, dst, .. }, Route { kind, reason, .. }) = (link, &*route);
            let memory = match link.classes[0].max(link.classes[1]) {
                Class::Plain => "",
                Class::Pool => " for pool memory",
                Class::Mapped => " for mapped memory",
            };
            let pair = format!("cuda:{src} to cuda:{dst}{memory}");
            log_at!({ level }, "{pair} is {kind}: {reason}");
        }
        route
    }

    pub(crate) fn list(&self) -> Vec<Verdict> {
        let verdict = |(link, record): (&Link, &Record)| {
            Some(Verdict {
                src: link.src,
                dst: link.dst,
                src_pooled: link.classes[0] == Class::Pool,
                dst_pooled: link.classes[1] == Class::Pool,
                src_mapped: link.classes[0] == Class::Mapped,
                dst_mapped: link.classes[1] == Class::Mapped,
                route: Route::clone(record.route.as_ref().filter(|_| record.is_verdict)?),
            })
        };
        lock(&self.0).iter().filter_map(verdict).collect()
    }

    /// A proof that is still running is kept, as a new one could only queue behind it.
    pub(crate) fn clear(&self) {
        lock(&self.0).retain(|_, record| {
            *record = Record {
                proof: record.proof.take(),
                ..Record::default()
            };
            record.proof.is_some()
        });
    }
}
