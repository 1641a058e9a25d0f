//! Events and completions.

use std::sync::{Arc, mpsc};
use std::task::{self, Poll, Wake, Waker};
use std::thread;

use cuda_safe::{Context, ErrorKind, Result};

use crate::common::{Lab, MOMENT, PATIENCE, Stall, refused, soon};

#[test]
fn an_event_follows_its_last_record() -> Result<()> {
    let lab = Lab::new();
    let event = lab.stream.create_event()?;
    assert!(event.is_done()?);
    assert_eq!(event.device(), lab.stream.device());
    let stall = Stall::new(&lab.stream)?;
    lab.stream.record(&event)?;
    assert!(!event.is_done()? && !event.synchronize_timeout(MOMENT)?);
    stall.open()?;
    event.synchronize()?;
    assert!(event.is_done()?);
    Ok(())
}

#[test]
fn timed_events_measure_a_pause() -> Result<()> {
    let lab = Lab::new();
    let (start, end) = (
        lab.stream.create_timed_event()?,
        lab.stream.create_timed_event()?,
    );
    refused(
        end.elapsed_since(&start),
        ErrorKind::InvalidArgument,
        &["cuEventElapsedTime", "record"],
    );
    lab.stream.record(&start)?;
    start.synchronize()?;
    lab.stream.host_function(|| thread::sleep(MOMENT))?;
    lab.stream.record(&end)?;
    assert!((MOMENT * 9 / 10..PATIENCE).contains(&end.elapsed_since(&start)?));
    assert!(start.elapsed_since(&end)?.is_zero());
    Ok(())
}

crate::across_devices!(
    an_event_records_only_at_home,
    any_stream_waits_for_any_point
);

fn an_event_records_only_at_home(lab: &Lab, other: Context) -> Result<()> {
    let stream = other.create_stream()?;
    let (ours, theirs) = (
        lab.stream.create_timed_event()?,
        stream.create_timed_event()?,
    );
    let both = ["GPU 0", &other.device().to_string()];
    refused(stream.record(&ours), ErrorKind::WrongDevice, &both);
    refused(theirs.elapsed_since(&ours), ErrorKind::WrongDevice, &both);
    Ok(())
}

fn any_stream_waits_for_any_point(lab: &Lab, other: Context) -> Result<()> {
    let (first, second) = (other.create_stream()?, other.create_stream()?);
    let event = lab.stream.create_event()?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.record(&event)?;
    first.wait(&event)?;
    second.wait(&lab.stream.completion()?)?;
    assert!(!first.synchronize_timeout(MOMENT)? && !second.is_done()?);
    stall.open()?;
    assert!(first.synchronize_timeout(PATIENCE)? && second.synchronize_timeout(PATIENCE)?);
    Ok(())
}

#[test]
fn a_completion_is_fixed_when_made() -> Result<()> {
    let lab = Lab::new();
    let before = lab.stream.completion()?;
    let stall = Stall::new(&lab.stream)?;
    let behind = lab.stream.completion()?;
    before.synchronize()?;
    assert!(before.is_done()? && !behind.clone().synchronize_timeout(MOMENT)?);
    assert_eq!(behind.device(), lab.stream.device());
    let opening = stall.open_soon();
    pollster::block_on(behind.clone().into_future())?;
    assert!(behind.is_done()?);
    opening.join().unwrap()
}

#[test]
fn a_stalled_stream_holds_up_no_other_callback() -> Result<()> {
    let lab = Lab::new();
    let second = lab.context.create_stream()?;
    let (sender, receiver) = mpsc::channel();
    let earlier = lab.stream.completion()?;
    let stall = Stall::new(&lab.stream)?;
    let points = [
        (lab.stream.completion()?, "stalled"),
        (second.completion()?, "free"),
        (earlier, "free"),
    ];
    for (completion, name) in points {
        let sender = sender.clone();
        completion.when_done(move |result| sender.send(result.map(|()| name)).unwrap());
    }
    let next = || receiver.recv_timeout(PATIENCE).unwrap();
    assert_eq!([next()?, next()?], ["free"; 2]);
    stall.open()?;
    assert_eq!(next()?, "stalled");
    Ok(())
}

#[test]
fn a_pending_future_is_woken_once_and_only_when_done() -> Result<()> {
    struct Wakes(mpsc::Sender<()>);
    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let lab = Lab::simulated("");
    let (stall, (sender, wakes)) = (Stall::new(&lab.stream)?, mpsc::channel());
    let mut future = Box::pin(lab.stream.completion()?.into_future());
    let waker = Waker::from(Arc::new(Wakes(sender)));
    let mut poll = || future.as_mut().poll(&mut task::Context::from_waker(&waker));
    assert!(poll().is_pending());
    assert!(soon(|| lab.count("cuEventQuery") > 10) && poll().is_pending());
    assert!(wakes.try_recv().is_err());
    stall.open()?;
    wakes.recv_timeout(PATIENCE).unwrap();
    assert!(matches!(poll(), Poll::Ready(Ok(()))) && wakes.try_recv().is_err());
    Ok(())
}

#[test]
fn completions_reuse_their_events() -> Result<()> {
    let lab = Lab::simulated("");
    (0..100).try_for_each(|_| lab.stream.completion().map(drop))?;
    assert_eq!(lab.count("cuEventCreate"), 1);
    Ok(())
}

#[test]
fn a_callback_may_block_on_another_completion() -> Result<()> {
    let lab = Lab::new();
    let (second, (sender, receiver)) = (lab.context.create_stream()?, mpsc::channel());
    let stall = Stall::new(&second)?;
    let later = second.completion()?;
    lab.stream.completion()?.when_done(move |result| {
        sender.send(result).unwrap();
        sender
            .send(pollster::block_on(later.into_future()))
            .unwrap();
    });
    receiver.recv_timeout(PATIENCE).unwrap()?;
    stall.open()?;
    receiver.recv_timeout(PATIENCE).unwrap()
}
