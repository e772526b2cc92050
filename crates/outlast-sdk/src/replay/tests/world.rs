//! Plays the server and the worker for one run, with every choice drawn from a seed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use prost::Message as _;

use crate::api::{self, CommandAttributes as C, Event, HistoryEvent, Payloads, update};
use crate::data::Converter;
use crate::replay::{Completion, Fault, Progress, Run, Workflows};
use crate::{Context, Error, Result};

/// `make!(Type { field, other: value })` leaves the remaining fields at their defaults.
macro_rules! make {
    ($type:ident { $($field:ident $(: $value:expr)?),* }) => {{
        #[allow(clippy::needless_update)]
        let message = api::$type { $($field $(: $value)?,)* ..Default::default() };
        message
    }};
}

pub fn code<Fut: Future<Output = Result<Vec<String>>> + 'static>(
    main: impl Fn(Context) -> Fut + Send + Sync + 'static,
) -> Arc<Workflows> {
    let mut workflows = Workflows::default();
    workflows.add("main", move |ctx, ()| main(ctx));
    Arc::new(workflows)
}

pub fn new_run(code: &Arc<Workflows>) -> Run {
    Run::new(code.clone(), Converter::default(), "id".into())
}

fn number(value: u32) -> Option<Payloads> {
    Converter::default().encode(&value).unwrap()
}

pub struct World {
    rng: fastrand::Rng,
    /// Whether there are failures, signals, updates, cancellations and resets.
    has_surprises: bool,
    pub events: Vec<HistoryEvent>,
    pub commands: Vec<api::Command>,
    /// What may happen next, by the event that made it possible.
    possible: BTreeMap<i64, Event>,
    last_completed_task: i64,
    /// It does not go back when a task is discarded.
    clock_s: i64,
    pub discarded_tasks: usize,
}

impl World {
    pub fn new(seed: u64, has_surprises: bool) -> Self {
        let mut world = Self {
            rng: fastrand::Rng::with_seed(seed),
            has_surprises,
            events: Vec::new(),
            commands: Vec::new(),
            possible: BTreeMap::new(),
            last_completed_task: 0,
            clock_s: 0,
            discarded_tasks: 0,
        };
        let workflow_type = Some("main".into());
        let original_execution_run_id = seed.to_string();
        world.push(make!(WorkflowExecutionStartedEventAttributes {
            workflow_type,
            original_execution_run_id
        }));
        world
    }

    /// Runs the workflow to its end. Before each task, `evict` says whether the worker has lost the run.
    pub fn play(mut self, code: &Arc<Workflows>, mut evict: impl FnMut() -> bool) -> Result<Self, Fault> {
        let mut cached = None;
        let mut locals = BTreeMap::new();
        for task_number in 0..5000 {
            let messages: Vec<_> = self.sometimes(4).then(|| self.update(task_number)).into_iter().collect();
            // A task is speculative if only an update causes it: the last event is the previous task's completion.
            let speculative = !messages.is_empty() && self.next_id() == self.last_completed_task + 2;
            self.push(make!(WorkflowTaskScheduledEventAttributes {}));
            let started = self.push(make!(WorkflowTaskStartedEventAttributes {}));
            let (mut run, seen) = match cached.take().filter(|_| !evict()) {
                Some(run) => (run, self.last_completed_task as usize),
                None => (new_run(code), 0),
            };
            let mut progress = run.start_task(&self.events[seen..], messages, HashMap::new())?;
            let completion = loop {
                match progress {
                    Progress::Finished(completion) => break completion,
                    Progress::AwaitsLocalActivities(new) => {
                        locals.extend(new.into_iter().map(|it| (it.op, it.unwanted)))
                    }
                }
                locals.retain(|_, unwanted| !unwanted.is_cancelled());
                if self.rng.u8(..3) == 0 {
                    break run.finish_task();
                }
                let op = *locals.keys().nth(self.rng.usize(..locals.len())).unwrap();
                let outcome =
                    if self.sometimes(4) { Err(Error::new("no")) } else { Ok(number(self.rng.u32(..100))) };
                progress = run.finish_local_activity(op, outcome)?;
            };

            if self.sometimes(15) {
                self.fail_task(task_number);
            } else if speculative && completion.commands.is_empty() && !completion.unfinished {
                self.events.truncate(started as usize - 2);
                self.discarded_tasks += 1;
                cached = run.discard_task(self.last_completed_task).then_some(run);
            } else if self.complete_task(started, completion) {
                return Ok(self);
            } else {
                cached = Some(run);
            }
            for _ in 0..self.rng.u8(..3) {
                self.let_something_happen();
            }
        }
        panic!("the workflow never ended");
    }

    fn sometimes(&mut self, one_in: u8) -> bool {
        self.has_surprises && self.rng.u8(..one_in) == 0
    }

    fn next_id(&self) -> i64 {
        self.events.len() as i64 + 1
    }

    fn push(&mut self, attributes: impl Into<Event>) -> i64 {
        let event_id = self.next_id();
        let attributes = attributes.into();
        self.clock_s += 1;
        let event_time = Some(prost_wkt_types::Timestamp { seconds: self.clock_s, nanos: 0 });
        let event_type = attributes.event_type().into();
        let attributes = Some(attributes);
        self.events.push(make!(HistoryEvent { event_id, event_time, event_type, attributes }));
        event_id
    }

    fn update(&mut self, task_number: u32) -> api::Message {
        let meta = Some(update::Meta { update_id: task_number.to_string(), ..Default::default() });
        let input = Some(update::Input { name: "add".into(), args: number(self.rng.u32(..4)), header: None });
        let value = update::Request { meta, input, ..Default::default() }.encode_to_vec();
        make!(Message { body: Some(prost_wkt_types::Any { value, ..Default::default() }) })
    }

    fn fail_task(&mut self, task_number: u32) {
        let cause = api::WorkflowTaskFailedCause::ResetWorkflow.into();
        let new_run_id = task_number.to_string();
        match self.rng.u8(..3) {
            // A transient task leaves nothing behind.
            0 => self.events.truncate(self.events.len() - 2),
            1 => drop(self.push(make!(WorkflowTaskTimedOutEventAttributes {}))),
            _ => drop(self.push(make!(WorkflowTaskFailedEventAttributes { cause, new_run_id }))),
        }
    }

    fn let_something_happen(&mut self) {
        if self.sometimes(3) {
            let signal_name = ["poke", "go"][self.rng.usize(..2)].into();
            let input = number(self.rng.u32(..100));
            self.push(make!(WorkflowExecutionSignaledEventAttributes { signal_name, input }));
        } else if self.sometimes(60) {
            self.push(make!(WorkflowExecutionCancelRequestedEventAttributes {}));
        } else if let Some(id) = self.rng.choice(self.possible.keys().copied().collect::<Vec<_>>()) {
            let event = self.possible.remove(&id).unwrap();
            if let Event::ChildWorkflowExecutionStartedEventAttributes(_) = event {
                let end = make!(ChildWorkflowExecutionCompletedEventAttributes {
                    initiated_event_id: id,
                    result: number(1)
                });
                self.possible.insert(id, end.into());
            }
            self.push(event);
        }
    }

    /// Returns whether the run has ended.
    fn complete_task(&mut self, started: i64, completion: Completion) -> bool {
        self.last_completed_task = started;
        self.push(make!(WorkflowTaskCompletedEventAttributes {}));
        for command in completion.commands {
            self.commands.push(command.clone());
            let event = self.handle_command(command.attributes.unwrap(), &completion.messages);
            self.push(event);
        }
        completion.closed
    }

    /// Panics at a command that a server would refuse.
    fn handle_command(&mut self, command: C, messages: &[api::Message]) -> Event {
        let id = self.next_id();
        match command {
            C::ScheduleActivityTaskCommandAttributes(it) => {
                let result = number(self.rng.u32(..100));
                let failure = Some(*Error::new("no").failure);
                let end = match self.sometimes(5) {
                    true => {
                        make!(ActivityTaskFailedEventAttributes { scheduled_event_id: id, failure }).into()
                    }
                    false => {
                        make!(ActivityTaskCompletedEventAttributes { scheduled_event_id: id, result }).into()
                    }
                };
                self.possible.insert(id, end);
                make!(ActivityTaskScheduledEventAttributes { activity_type: it.activity_type }).into()
            }
            C::RequestCancelActivityTaskCommandAttributes(it) => {
                let scheduled_event_id = it.scheduled_event_id;
                let end = self.possible.get_mut(&scheduled_event_id).expect("the activity is open");
                if self.rng.bool() {
                    *end = make!(ActivityTaskCanceledEventAttributes { scheduled_event_id }).into();
                }
                make!(ActivityTaskCancelRequestedEventAttributes { scheduled_event_id }).into()
            }
            C::StartTimerCommandAttributes(it) => {
                let fired =
                    make!(TimerFiredEventAttributes { started_event_id: id, timer_id: it.timer_id.clone() });
                self.possible.insert(id, fired.into());
                make!(TimerStartedEventAttributes { timer_id: it.timer_id }).into()
            }
            C::CancelTimerCommandAttributes(it) => {
                let is_it = |_: &_, end: &mut _| matches!(end, Event::TimerFiredEventAttributes(end) if end.timer_id == it.timer_id);
                assert_eq!(self.possible.extract_if(.., is_it).count(), 1, "the timer is open");
                make!(TimerCanceledEventAttributes { timer_id: it.timer_id }).into()
            }
            C::StartChildWorkflowExecutionCommandAttributes(it) => {
                self.possible.insert(
                    id,
                    make!(ChildWorkflowExecutionStartedEventAttributes { initiated_event_id: id }).into(),
                );
                let workflow_type = it.workflow_type;
                let workflow_id = it.workflow_id;
                make!(StartChildWorkflowExecutionInitiatedEventAttributes { workflow_type, workflow_id })
                    .into()
            }
            C::RequestCancelExternalWorkflowExecutionCommandAttributes(it) => {
                let workflow_execution = api::execution(it.workflow_id, "");
                make!(RequestCancelExternalWorkflowExecutionInitiatedEventAttributes { workflow_execution })
                    .into()
            }
            C::RecordMarkerCommandAttributes(it) => make!(MarkerRecordedEventAttributes {
                marker_name: it.marker_name,
                details: it.details,
                failure: it.failure
            })
            .into(),
            C::ProtocolMessageCommandAttributes(it) => {
                let message = messages.iter().find(|message| message.id == it.message_id).unwrap().clone();
                let protocol_instance_id = message.protocol_instance_id;
                let body = message.body.unwrap();
                if body.type_url.ends_with("Acceptance") {
                    let accepted_request = update::Acceptance::decode(&*body.value).unwrap().accepted_request;
                    make!(WorkflowExecutionUpdateAcceptedEventAttributes {
                        protocol_instance_id,
                        accepted_request
                    })
                    .into()
                } else {
                    let update::Response { meta, outcome } = update::Response::decode(&*body.value).unwrap();
                    make!(WorkflowExecutionUpdateCompletedEventAttributes { meta, outcome }).into()
                }
            }
            C::ModifyWorkflowPropertiesCommandAttributes(_) => {
                make!(WorkflowPropertiesModifiedEventAttributes {}).into()
            }
            C::CompleteWorkflowExecutionCommandAttributes(it) => {
                make!(WorkflowExecutionCompletedEventAttributes { result: it.result }).into()
            }
            other => panic!("no program issues {other:?}"),
        }
    }
}
