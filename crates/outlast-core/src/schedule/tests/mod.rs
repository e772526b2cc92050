mod bench;

use bench::*;
use outlast_proto::api::ScheduleOverlapPolicy::{self as Policy, *};
use outlast_proto::api::{self, *};
use outlast_proto::import::ImportScheduleRequest;

use super::Schedule;
use super::decide::{BACKFILL_SHARE, STARTS_MAX, WAITING_MAX};
use crate::run::{Relation, ResetPlan, Run};
use crate::schema::schedule::StoredSchedule;
use crate::schema::testing::check_parts;
use crate::{Entity, Error, EventId, Selector, Time, search};

fn done() -> CompleteWorkflowExecutionCommandAttributes {
    let result = Some(Payloads { payloads: vec![search::json_payload(&"paid".into())] });
    CompleteWorkflowExecutionCommandAttributes { result }
}

fn failed(message: &str) -> FailWorkflowExecutionCommandAttributes {
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(Default::default()));
    let failure = Some(Failure { message: message.into(), failure_info, ..Default::default() });
    FailWorkflowExecutionCommandAttributes { failure }
}

fn trigger(policy: Policy) -> SchedulePatch {
    let trigger = TriggerImmediatelyRequest { overlap_policy: policy.into(), scheduled_time: None };
    SchedulePatch { trigger_immediately: Some(trigger), ..Default::default() }
}

fn backfill(from: i64, to: i64, policy: Policy) -> SchedulePatch {
    let start_time = at(from).wire();
    let end_time = at(to).wire();
    let backfill = BackfillRequest { start_time, end_time, overlap_policy: policy.into() };
    SchedulePatch { backfill_request: vec![backfill], ..Default::default() }
}

fn pause() -> SchedulePatch {
    SchedulePatch { pause: "audit".into(), ..Default::default() }
}

fn unpause() -> SchedulePatch {
    SchedulePatch { unpause: "audited".into(), ..Default::default() }
}

/// The parts of a schedule, for editing.
struct Parts<'a> {
    spec: &'a mut ScheduleSpec,
    workflow: &'a mut NewWorkflowExecutionInfo,
    policies: &'a mut SchedulePolicies,
    state: &'a mut ScheduleState,
}

fn with(overlap: Policy, edit: impl FnOnce(Parts)) -> api::Schedule {
    let mut schedule = plan(overlap);
    let api::Schedule {
        spec: Some(spec),
        action: Some(action),
        policies: Some(policies),
        state: Some(state),
    } = &mut schedule
    else {
        unreachable!()
    };
    let Some(schedule_action::Action::StartWorkflow(workflow)) = &mut action.action else { unreachable!() };
    edit(Parts { spec, workflow, policies, state });
    schedule
}

fn limit_actions(parts: Parts, count: i64) {
    parts.state.limited_actions = true;
    parts.state.remaining_actions = count;
}

fn started(run: &Run) -> WorkflowExecutionStartedEventAttributes {
    match events(run, EventType::WorkflowExecutionStarted).remove(0).attributes {
        Some(EventKind::WorkflowExecutionStartedEventAttributes(started)) => started,
        _ => unreachable!(),
    }
}

fn future(bench: &Bench) -> Vec<Time> {
    bench.schedule().future_times(bench.now).flatten().map(Time::from).collect()
}

#[track_caller]
fn check_listed_as_described(bench: &mut Bench) {
    let namespace = bench.cx().namespace;
    let (entry, times) = bench.visibility.schedule_entry(&namespace, bench.now).unwrap();
    let listed = entry.info.unwrap();
    let state = bench.state();
    let recent = bench.info().recent_actions;
    assert_eq!((listed.paused, listed.notes), (state.paused, state.notes));
    assert_eq!(listed.recent_actions, recent[recent.len().saturating_sub(5)..]);
    let described: Vec<_> = future(bench).into_iter().take(5).collect();
    assert_eq!(times.flatten().map(Time::from).collect::<Vec<_>>(), described);
}

#[test]
fn a_list_keeps_up_with_actions_skips_and_a_long_pause() {
    let mut bench = Bench::new(with(Skip, |parts| parts.spec.jitter = seconds(9)));
    for second in 1..260 {
        bench.live_until(second);
        match second {
            160 => bench.patch(pause()),
            240 => bench.patch(unpause()),
            _ if second % 20 == 0 && bench.open_runs().count() > 0 => bench.end(done()),
            _ => {}
        }
        check_listed_as_described(&mut bench);
    }
    assert!(bench.info().action_count > 5 && bench.info().overlap_skipped > 5);
}

/// Four times fall due while the first run is open, and then that run ends.
#[track_caller]
fn check_overlap(policy: Policy, before: &str, after: &str, skipped: i64, buffered: i64) {
    let mut bench = Bench::new(plan(policy));
    bench.live_until(45);
    bench.check(before);
    bench.end(done());
    bench.check(after);
    let info = bench.info();
    assert_eq!((info.overlap_skipped, info.buffer_size), (skipped, buffered));
    assert_eq!(info.action_count, bench.runs.len() as i64);
}

#[test]
fn overlap_policies() {
    check_overlap(Unspecified, "10 Running", "10 Completed", 3, 0);
    check_overlap(Skip, "10 Running", "10 Completed", 3, 0);
    check_overlap(BufferOne, "10 Running", "10 Completed, 20 Running", 2, 0);
    check_overlap(BufferAll, "10 Running", "10 Completed, 20 Running", 0, 2);
    check_overlap(CancelOther, "10 Cancelling", "10 Completed, 40 Running", 2, 0);
    let earlier = "10 Terminated, 20 Terminated, 30 Terminated";
    check_overlap(
        TerminateOther,
        &format!("{earlier}, 40 Running"),
        &format!("{earlier}, 40 Completed"),
        0,
        0,
    );
    let later = "20 Running, 30 Running, 40 Running";
    check_overlap(AllowAll, &format!("10 Running, {later}"), &format!("10 Completed, {later}"), 0, 0);
}

#[test]
fn a_time_is_not_skipped_for_a_run_whose_report_is_still_on_the_way() {
    let mut bench = Bench::new(plan(Skip));
    bench.live_until(19);
    bench.command(done());
    bench.sleep_until(20);
    bench.check("10 Completed, 20 Running");
}

#[test]
fn the_whole_chain_counts_as_running() {
    let mut bench = Bench::new(plan(BufferOne));
    bench.live_until(25);
    bench.end(ContinueAsNewWorkflowExecutionCommandAttributes::default());
    bench.check("10 ContinuedAsNew, 10 Running");
    bench.patch(trigger(TerminateOther));
    bench.check("10 ContinuedAsNew, 10 Terminated, 20 Terminated, 25 Running");
}

#[test]
fn a_run_that_is_reset_goes_on_running() {
    let mut bench = Bench::new(plan(BufferOne));
    bench.live_until(25);
    bench.command(RecordMarkerCommandAttributes { marker_name: "m".into(), ..Default::default() });
    bench.step_runs("job-2027-01-01T00:00:10Z", Selector::Current, |execution, cx| {
        let request_id = "r".into();
        let workflow_task_finish_event_id = 4;
        let request =
            ResetWorkflowExecutionRequest { request_id, workflow_task_finish_event_id, ..Default::default() };
        let base = execution.run().unwrap();
        let mut reset = ResetPlan::new(cx, request).unwrap().begin(cx, base).unwrap();
        for event in base.history_slice(..EventId(4)).cached.joined().decode().unwrap() {
            reset.take(event, Relation::Base);
        }
        execution.reset(cx, reset).unwrap();
    });
    bench.settle();
    bench.check("10 Terminated, 10 Running");
    bench.end(done());
    bench.check("10 Terminated, 10 Completed, 20 Running");
}

#[test]
fn a_run_that_is_deleted_makes_way() {
    let mut bench = Bench::new(plan(BufferOne));
    bench.live_until(25);
    bench.step_runs("job-2027-01-01T00:00:10Z", Selector::Current, |runs, cx| runs.run().unwrap().delete(cx));
    bench.settle();
    bench.check("10 Terminated, 20 Running");
}

#[test]
fn a_new_policy_applies_to_the_actions_that_wait() {
    for (policy, runs, skipped) in
        [(AllowAll, "10 Running, 20 Running, 30 Running", 0), (Skip, "10 Running", 2)]
    {
        let mut bench = Bench::new(plan(BufferAll));
        bench.live_until(35);
        bench.update(|schedule| *schedule = plan(policy));
        bench.check(runs);
        assert_eq!((bench.info().overlap_skipped, bench.info().buffer_size), (skipped, 0));
    }
}

#[test]
fn a_taken_workflow_id_counts_as_an_overlap() {
    let mut bench = Bench::new(with(AllowAll, |parts| parts.policies.keep_original_workflow_id = true));
    bench.live_until(25);
    bench.end(done());
    bench.live_until(35);
    bench.check("Completed, Running");
    assert_eq!((bench.info().action_count, bench.info().overlap_skipped), (2, 1));
}

#[test]
fn catching_up_takes_the_times_inside_the_window() {
    for (policy, runs, skipped) in [
        (AllowAll, "70 Running, 80 Running, 90 Running", 0),
        (Skip, "70 Running", 2),
        (TerminateOther, "90 Running", 2),
    ] {
        let mut bench = Bench::new(with(policy, |parts| parts.policies.catchup_window = seconds(25)));
        bench.sleep_until(95);
        bench.check(runs);
        assert_eq!((bench.info().missed_catchup_window, bench.info().overlap_skipped), (6, skipped));
    }
}

#[test]
fn the_window_is_a_year_by_default_and_ten_seconds_at_least() {
    for (given, used) in [(None, 365 * 86_400), (seconds(0), 10), (seconds(11), 11)] {
        let bench = Bench::new(with(Skip, |parts| parts.policies.catchup_window = given));
        let policies = bench.schedule().describe().schedule.unwrap().policies.unwrap();
        assert_eq!(policies.catchup_window, seconds(used));
    }
}

#[test]
fn millions_of_missed_times_are_passed_in_two_steps() {
    let mut bench = Bench::new(with(AllowAll, |parts| parts.policies.catchup_window = seconds(10)));
    bench.now = at(100_000_000);
    bench.wake();
    bench.run_commands(|| false);
    bench.run_commands(|| false);
    bench.check("99999990 Running, 100000000 Running");
}

#[test]
fn a_long_outage_drops_nothing_and_keeps_state_small() {
    let mut bench = Bench::new(plan(AllowAll));
    bench.now = at(5000);
    bench.wake();
    assert_eq!(bench.schedule().starts.len(), STARTS_MAX);
    bench.settle();
    assert_eq!(bench.nominal_seconds(), (10..=5000).step_by(10).collect::<Vec<_>>());

    let mut bench = Bench::new(plan(BufferAll));
    bench.sleep_until(10_100);
    assert_eq!(bench.info().buffer_size, WAITING_MAX as i64);
    bench.update(|schedule| *schedule = plan(AllowAll));
    assert_eq!(bench.nominal_seconds(), (10..=10_100).step_by(10).collect::<Vec<_>>());
}

#[test]
fn times_that_pass_in_a_pause_are_not_made_up_for() {
    let mut bench = Bench::new(plan(AllowAll));
    bench.live_until(15);
    bench.patch(pause());
    assert_eq!(bench.schedule().next_deadline(), None);
    bench.live_until(42);
    assert_eq!(future(&bench)[..2], [at(50), at(60)]);
    bench.patch(trigger(Unspecified));
    bench.patch(unpause());
    bench.live_until(55);
    bench.check("10 Running, 42 Running, 50 Running");
    assert_eq!((bench.state().notes.as_str(), bench.info().missed_catchup_window), ("audited", 0));
}

#[test]
fn the_limit_counts_only_the_clocks_actions() {
    let mut bench = Bench::new(with(AllowAll, |parts| limit_actions(parts, 2)));
    bench.patch(trigger(Unspecified));
    assert_eq!(future(&bench), [at(10), at(20)]);
    bench.sleep_until(100);
    bench.check("0 Running, 10 Running, 20 Running");
    assert_eq!((bench.state().remaining_actions, bench.schedule().next_deadline()), (0, None));

    bench.update(|schedule| schedule.state.as_mut().unwrap().remaining_actions = 1);
    bench.live_until(200);
    assert_eq!(bench.nominal_seconds(), [0, 10, 20, 110]);
}

#[test]
fn a_skipped_time_uses_up_no_action() {
    let mut bench = Bench::new(with(Skip, |parts| limit_actions(parts, 2)));
    bench.live_until(35);
    bench.end(done());
    bench.live_until(100);
    bench.check("10 Completed, 40 Running");
}

#[test]
fn a_failure_pauses_after_the_last_retry_and_stops_what_waits() {
    let mut bench = Bench::new(with(BufferAll, |parts| {
        parts.policies.pause_on_failure = true;
        parts.workflow.retry_policy = Some(RetryPolicy { maximum_attempts: 2, ..Default::default() });
    }));
    bench.live_until(25);
    bench.end(failed("declined"));
    assert!(!bench.state().paused);
    bench.live_until(35);
    bench.end(failed(&"é".repeat(600)));
    bench.live_until(100);
    bench.check("10 Failed, 10 Failed");
    let ScheduleState { paused, notes, .. } = bench.state();
    assert!(paused && notes.starts_with("paused due to workflow failure: job-2027-01-01T00:00:10Z: éé"));
    // The notes have been cut to what an update may send back.
    bench.update(|schedule| schedule.state.as_mut().unwrap().paused = false);
    bench.live_until(115);
    bench.check("10 Failed, 10 Failed, 110 Running");
}

#[test]
fn only_failures_and_timeouts_pause() {
    use WorkflowExecutionStatus::*;
    let cases =
        [(Completed, false), (Canceled, false), (Terminated, false), (Failed, true), (TimedOut, true)];
    for ((status, pauses), is_wanted) in cases.into_iter().flat_map(|case| [(case, true), (case, false)]) {
        let mut bench = Bench::new(with(Skip, |parts| {
            parts.policies.pause_on_failure = is_wanted;
            parts.workflow.workflow_run_timeout = seconds(5);
        }));
        bench.live_until(if status == TimedOut { 16 } else { 11 });
        match status {
            Completed => bench.command(done()),
            Failed => bench.command(failed("declined")),
            Canceled => bench.command(CancelWorkflowExecutionCommandAttributes::default()),
            _ => bench.step_runs("job-2027-01-01T00:00:10Z", Selector::Current, |runs, cx| {
                runs.run().unwrap().wake(cx);
                let run = runs.run().unwrap();
                if run.is_open() {
                    run.terminate(cx, Default::default()).unwrap();
                }
            }),
        }
        bench.settle();
        assert_eq!(bench.info().recent_actions[0].start_workflow_status(), status);
        assert_eq!(bench.state().paused, pauses && is_wanted, "{status:?}");
    }
}

#[test]
fn a_run_is_told_the_last_result_and_any_failure_since() {
    let mut bench = Bench::new(plan(BufferAll));
    bench.live_until(45);
    bench.end(done());
    bench.end(failed("declined"));
    bench.end(done());
    let told: Vec<_> = bench.runs.values().map(|runs| started(&runs[0])).collect();
    let told: Vec<_> =
        told.into_iter().map(|event| (event.last_completion_result, event.continued_failure)).collect();
    let result = done().result;
    let failure = failed("declined").failure;
    assert_eq!(told, [(None, None), (result.clone(), None), (result.clone(), failure), (result, None)]);
}

#[test]
#[expect(deprecated)]
fn a_start_that_has_become_invalid_is_reported_and_blocks_nothing() {
    let mut bench = Bench::empty();
    let plain = bench.registry.clone();
    let cx = bench.cx();
    let mut namespace = crate::namespace::Namespace::clone(&cx.namespace);
    namespace.add_search_attribute(&cx, "Shop", IndexedValueType::Keyword.into()).unwrap();
    std::sync::Arc::make_mut(&mut bench.registry).insert(namespace);
    let indexed_fields = [("Shop".to_owned(), search::json_payload(&"north".into()))].into();
    let attributes = Some(SearchAttributes { indexed_fields });
    bench.create(with(Skip, |parts| parts.workflow.search_attributes = attributes)).unwrap();

    let complete = std::mem::replace(&mut bench.registry, plain);
    bench.live_until(15);
    assert!(bench.info().invalid_schedule_error.contains("search attribute Shop"));
    bench.registry = complete;
    bench.live_until(25);
    bench.check("20 Running");
    assert_eq!(bench.info().invalid_schedule_error, "");
}

#[test]
fn a_backfill_includes_both_ends_and_follows_its_own_policy() {
    for (policy, runs) in [
        (AllowAll, "-40 Running, -30 Running, -20 Running"),
        (BufferAll, "-40 Completed, -30 Completed, -20 Completed"),
        (BufferOne, "-40 Completed, -30 Completed"),
        (Unspecified, "-40 Completed"),
        (CancelOther, "-20 Completed"),
    ] {
        // Neither a pause, nor the limit on actions, nor the catch-up window applies.
        let mut bench = Bench::new(with(Skip, |parts| {
            parts.state.paused = true;
            parts.state.limited_actions = true;
            parts.policies.catchup_window = seconds(10);
        }));
        bench.patch(backfill(-40, -20, policy));
        while policy != AllowAll && bench.open_runs().count() > 0 {
            assert_eq!(bench.open_runs().count(), 1);
            bench.end(done());
        }
        bench.check(runs);
    }
}

#[test]
fn a_long_backfill_leaves_room_for_the_clock() {
    let mut bench = Bench::new(plan(AllowAll));
    bench.send("", backfill(-5000, -10, AllowAll)).unwrap();
    bench.now = at(10);
    bench.wake();
    assert_eq!(bench.schedule().starts.len(), BACKFILL_SHARE + 1);
    bench.run_commands(|| false);
    assert_eq!(bench.nominal_seconds().last(), Some(&10));
    bench.settle();
    assert_eq!(bench.nominal_seconds(), (-5000..0).step_by(10).chain([10]).collect::<Vec<_>>());
}

#[test]
fn a_backfill_runs_a_finished_time_again_but_the_clock_does_not() {
    let mut bench = Bench::new(plan(Skip));
    bench.patch(backfill(10, 10, Skip));
    bench.end(done());
    bench.live_until(15);
    bench.check("10 Completed");
    bench.patch(backfill(10, 10, Skip));
    bench.check("10 Completed, 10 Running");
}

#[test]
fn a_resent_patch_takes_effect_once() {
    let mut bench = Bench::new(plan(AllowAll));
    for second in [1, 2] {
        bench.live_until(second);
        bench.send("same", trigger(Unspecified)).unwrap();
    }
    bench.settle();
    bench.check("1 Running");
}

#[test]
fn jitter_delays_each_action_to_the_time_that_was_announced() {
    let mut bench = Bench::new(with(AllowAll, |parts| parts.spec.jitter = seconds(4)));
    let announced = future(&bench);
    bench.live_until(109);
    assert_eq!(bench.nominal_seconds(), (10..=100).step_by(10).collect::<Vec<_>>());
    let actions = bench.info().recent_actions;
    assert_eq!(
        actions.iter().map(|action| action.actual_time.unwrap().into()).collect::<Vec<Time>>(),
        announced
    );
    let delays: Vec<_> = announced.iter().zip(1..).map(|(time, n)| time.micros - at(n * 10).micros).collect();
    assert!(delays.iter().all(|delay| (0..4_000_000).contains(delay)), "{delays:?}");
    assert!(delays.iter().any(|delay| *delay != delays[0]));
}

#[test]
fn an_update_neither_loses_nor_repeats_a_time_that_waits_out_its_jitter() {
    for has_started in [false, true] {
        let mut bench = Bench::new(with(AllowAll, |parts| parts.spec.jitter = seconds(9)));
        bench.now = Time { micros: future(&bench)[0].micros - i64::from(!has_started) };
        bench.wake();
        bench.settle();
        assert!(bench.now > at(10) && bench.runs.len() == usize::from(has_started));
        bench.update(|schedule| schedule.spec.as_mut().unwrap().end_time = at(20).wire());
        bench.live_until(100);
        assert_eq!((bench.nominal_seconds(), bench.info().overlap_skipped), (vec![10, 20], 0));
    }
}

#[test]
fn a_new_spec_counts_from_the_update() {
    let mut bench = Bench::new(plan(AllowAll));
    // The wake for second 10 is late.
    bench.now = at(13);
    bench.update(|schedule| schedule.spec = every("4s"));
    bench.live_until(20);
    assert_eq!(bench.nominal_seconds(), [10, 16, 20]);
}

#[test]
fn a_conflict_token_is_spent_by_each_change_that_an_update_would_overwrite() {
    fn create_afresh(bench: &mut Bench) {
        bench.stored.clear();
        bench.create(plan(Skip)).unwrap();
    }
    type Change = fn(&mut Bench);
    let changes: [(Change, bool); 5] = [
        (|bench| bench.patch(trigger(Unspecified)), false),
        (|bench| bench.update(|_| {}), true),
        (|bench| bench.patch(pause()), true),
        (|bench| bench.live_until(10), true),
        (create_afresh, true),
    ];
    for (change, is_spent) in changes {
        let mut bench = Bench::new(with(Skip, |parts| limit_actions(parts, 5)));
        let conflict_token = bench.schedule().conflict_token();
        change(&mut bench);
        let request =
            UpdateScheduleRequest { schedule: Some(plan(Skip)), conflict_token, ..Default::default() };
        let result = bench.step(|execution, cx| execution.schedule()?.update(cx, request));
        assert!(if is_spent { matches!(result, Err(Error::Precondition(_))) } else { result.is_ok() });
    }
}

#[test]
fn a_schedule_ignores_the_runs_of_an_earlier_one_with_its_id() {
    let fragile = with(BufferAll, |parts| parts.policies.pause_on_failure = true);
    let mut bench = Bench::new(fragile.clone());
    bench.live_until(15);
    bench.step(|execution, _| execution.schedule().map(Schedule::delete)).unwrap();
    bench.create(fragile).unwrap();
    bench.live_until(35);
    bench.end(failed("declined"));
    bench.check("10 Failed, 20 Running");
    assert!(!bench.state().paused);
}

#[test]
fn bad_schedules_and_patches_are_refused_by_name() {
    #[track_caller]
    fn check(result: crate::Result<()>, cause: &str) {
        assert!(matches!(&result, Err(Error::Invalid(text)) if text.contains(cause)), "{result:?}");
    }
    let negative = Some(api::Duration { seconds: -1, nanos: 0 });
    let create = |edit: &dyn Fn(Parts)| Bench::empty().create(with(Skip, edit));
    check(create(&|parts| parts.state.remaining_actions = -1), "remaining_actions");
    check(create(&|parts| parts.policies.catchup_window = negative), "catchup_window");
    check(create(&|parts| parts.policies.overlap_policy = 99), "overlap_policy");
    check(create(&|parts| parts.spec.jitter = negative), "jitter");
    check(create(&|parts| parts.workflow.workflow_run_timeout = negative), "workflow_run_timeout");
    check(create(&|parts| parts.workflow.task_queue = None), "task_queue");
    check(create(&|parts| parts.workflow.cron_schedule = "@daily".into()), "cron_schedule");
    // It would be too long only with the time appended.
    check(create(&|parts| parts.workflow.workflow_id = "w".repeat(990)), "workflow_id");
    check(Bench::empty().create(api::Schedule::default()), "start_workflow");

    let mut bench = Bench::new(plan(Skip));
    check(bench.send("", backfill(20, 10, Skip)), "end_time");
    check(bench.send("", SchedulePatch { unpause: "too".into(), ..pause() }), "both");
    let flood = SchedulePatch { backfill_request: vec![Default::default(); 1001], ..Default::default() };
    assert!(matches!(bench.send("", flood), Err(Error::Exhausted(..))));
}

#[test]
fn an_intricate_spec_takes_bounded_steps() {
    // Each day is searched to its last minute, past many exclusions.
    let schedule = with(Skip, |parts| {
        parts.spec.cron_string = vec!["* * * * *".into()];
        let exclusion = |hour: &str, minute: &str| CalendarSpec {
            hour: hour.into(),
            minute: minute.into(),
            ..Default::default()
        };
        #[expect(deprecated)]
        parts
            .spec
            .exclude_calendar
            .extend(vec![exclusion("0-22", "*"); 99].into_iter().chain([exclusion("23", "0-58")]));
    });
    let mut bench = Bench::new(schedule);
    bench.send("", backfill(-900 * 86_400, 0, Skip)).unwrap();
    assert!(bench.schedule().progress.has_more && bench.info().overlap_skipped < 20);

    let start_time = at(0).wire();
    let end_time = at(900 * 86_400).wire();
    let request = ListScheduleMatchingTimesRequest { start_time, end_time, ..Default::default() };
    let mut times = bench.schedule().matching_times(&request).unwrap();
    assert!(times.by_ref().count() < 900 && times.have_given_up());
}

/// Answers get lost, reports come late, and the server is down now and then.
#[test]
fn every_time_is_accounted_for_once_whatever_is_lost() {
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policy = [Skip, BufferOne, BufferAll, CancelOther, TerminateOther, AllowAll][seed as usize % 6];
        let mut bench = Bench::new(with(policy, |parts| {
            parts.spec.jitter = seconds(rng.u64(0..3) * 8);
            parts.spec.end_time = at(300).wire();
        }));
        let is_busy = |run: &Run| run.is_open() || run.has_pending_messages();
        while bench.runs.values().flatten().any(is_busy) || bench.schedule().next_deadline().is_some() {
            match rng.u8(0..8) {
                0 | 1 => bench.now = bench.now + std::time::Duration::from_millis(rng.u64(0..15_000)),
                2 => bench.wake(),
                3 | 4 => {
                    bench.run_commands(|| rng.u8(0..3) == 0);
                }
                5 => {
                    bench.deliver_reports(|| rng.u8(0..3) == 0);
                }
                6 if bench.open_runs().count() > 0 => bench.command(done()),
                _ => {}
            }
            assert!(policy == AllowAll || bench.open_runs().count() <= 1, "seed {seed}");
        }
        let info = bench.info();
        let mut times = bench.nominal_seconds();
        let accounted = info.action_count + info.overlap_skipped;
        assert_eq!((accounted, info.action_count), (30, times.len() as i64), "seed {seed}");
        times.dedup();
        assert_eq!(times.len() as i64, info.action_count, "seed {seed}");
        assert!(info.overlap_skipped == 0 || !matches!(policy, BufferAll | AllowAll), "seed {seed}");
    }
}

#[test]
fn long_notes_are_cut_except_in_a_pause() {
    // The limit falls inside a character.
    let long = "€".repeat(500);
    let cut = "€".repeat(333);
    let schedule = with(Skip, |parts| parts.state.notes.clone_from(&long));
    let mut bench = Bench::new(schedule.clone());
    assert_eq!(bench.state().notes, cut);
    bench.update(|schedule| schedule.state.as_mut().unwrap().notes = format!("ab{long}"));
    assert_eq!(bench.state().notes, format!("ab{}", "€".repeat(332)));
    let refusal = bench.send("", SchedulePatch { pause: long, ..Default::default() }).unwrap_err();
    assert!(refusal.to_string().contains("pause is longer than 1000 bytes"));

    let mut bench = Bench::empty();
    let description = Some(DescribeScheduleResponse { schedule: Some(schedule), ..Default::default() });
    let request = ImportScheduleRequest { schedule_id: "s".into(), description, ..Default::default() };
    bench.step(|execution, cx| execution.import(cx, request)).unwrap();
    assert_eq!(bench.state().notes, cut);
}

/// Sends triggers in second 5, each for the second that it names, if any.
#[track_caller]
fn check_triggers(named_seconds: &[Option<i64>], started: usize) {
    let mut bench = Bench::new(plan(AllowAll));
    bench.live_until(5);
    for second in named_seconds {
        let scheduled_time = second.and_then(|second| at(second).wire());
        let trigger = TriggerImmediatelyRequest { scheduled_time, ..Default::default() };
        bench.patch(SchedulePatch { trigger_immediately: Some(trigger), ..Default::default() });
    }
    assert_eq!(bench.open_runs().count(), started);
}

#[test]
fn triggers_are_one_action_only_if_they_name_the_same_time() {
    check_triggers(&[Some(1), Some(1)], 1);
    check_triggers(&[Some(1), Some(2), Some(1)], 2);
    check_triggers(&[None, Some(2), None], 3);
    check_triggers(&[Some(5), None], 2);
}

#[test]
fn the_schema_describes_every_stored_part() {
    check_parts!(Schedule as StoredSchedule {
        definition,
        state,
        progress,
        info,
        last_completion,
        manual_requests / removed_manual_requests,
        waiting / removed_waiting,
        starts / removed_starts,
        recent_requests / removed_recent_requests,
    });
}

#[test]
fn a_schedule_that_a_failover_took_back_does_not_wait_for_a_workflow_that_has_reported() {
    let mut bench = Bench::new(plan(BufferAll));
    let replicated = bench.stored.clone();
    bench.live_until(10);
    bench.end(done());

    bench.stored = replicated;
    bench.sleep_until(20);
    bench.check("10 Completed, 20 Running");
    assert_eq!(bench.info().action_count, 2);
}
