//! `TestService`, with which tests control a clock that skips. Any other server refuses it.

use std::sync::Arc;

use outlast_core::{Error, Result, Time, validate};
use outlast_history::TimeSkippingClock;
use outlast_proto::test_service::*;

use crate::call::Call;
use crate::method::{Access, Class, Method, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

pub fn declare(routes: &mut Routes) {
    let method = |name, waits, standby| {
        let path = format!("/temporal.api.testservice.v1.TestService/{name}");
        Method::new(path, Routing::AnyNode, Access::Nobody, Class::Other, waits, standby)
    };
    routes.add_method(lock, method("LockTimeSkipping", Waits::Never, Standby::Forward));
    routes.add_method(unlock, method("UnlockTimeSkipping", Waits::Never, Standby::Forward));
    routes.add_method(sleep, method("Sleep", Waits::LongPoll, Standby::Forward));
    routes.add_method(sleep_until, method("SleepUntil", Waits::LongPoll, Standby::Forward));
    routes.add_method(skip, method("UnlockTimeSkippingWithSleep", Waits::LongPoll, Standby::Forward));
    routes.add_method(now, method("GetCurrentTime", Waits::Never, Standby::PreferCopy));
}

fn skipping_clock(call: &Call) -> Result<&TimeSkippingClock> {
    let refusal = || Error::Unimplemented("time skips only on a test server, which is `outlast PORT`".into());
    call.node().world.skipping_clock().map(Arc::as_ref).ok_or_else(refusal)
}

async fn lock(call: Call, _: LockTimeSkippingRequest) -> Result<LockTimeSkippingResponse> {
    skipping_clock(&call)?.lock();
    Ok(Default::default())
}

async fn unlock(call: Call, _: UnlockTimeSkippingRequest) -> Result<UnlockTimeSkippingResponse> {
    skipping_clock(&call)?.unlock();
    Ok(Default::default())
}

async fn sleep(call: Call, request: SleepRequest) -> Result<SleepResponse> {
    let clock = skipping_clock(&call)?;
    clock.sleep_until(clock.time() + validate::duration("duration", request.duration)?).await;
    Ok(Default::default())
}

async fn sleep_until(call: Call, request: SleepUntilRequest) -> Result<SleepResponse> {
    let clock = skipping_clock(&call)?;
    let end = request.timestamp.ok_or_else(|| Error::invalid("timestamp is not set"))?;
    clock.sleep_until(Time::from(end).min(Time::MAX)).await;
    Ok(Default::default())
}

async fn skip(call: Call, request: SleepRequest) -> Result<SleepResponse> {
    let clock = skipping_clock(&call)?;
    let duration = validate::duration("duration", request.duration)?;
    // However busy the engine is, it takes no longer than a real sleep.
    _ = tokio::time::timeout(duration, clock.skip(&call.node().matching, duration)).await;
    Ok(Default::default())
}

async fn now(call: Call, (): ()) -> Result<GetCurrentTimeResponse> {
    Ok(GetCurrentTimeResponse { time: skipping_clock(&call)?.time().wire() })
}
