//! Wires the components together, and lists the background tasks.

use std::{sync::Arc, time::Duration};

use hookrelay_config::Config;
use hookrelay_model::{DestinationKind, IdGenerator, SignalCode};
use hookrelay_registry::{ConfigureError, Keyring, ManagedRecords, Registry, Snapshot};
use hookrelay_store::{Store, StoreError};
use hookrelay_transport::Transport;
use tokio::{sync::mpsc, time::timeout};

use crate::{
    alerts::{AlertScheduler, AlertSender},
    clock::Clock,
    cluster::{Leadership, Membership},
    commit::{CommitWriter, Committer},
    definition_sync::DefinitionSync,
    delivery::{
        AttemptRunner, Command, DigestBuilder, Dispatcher, DispatcherHandle, QueueControl,
        QueuePoller, QueueWorkers, StoreTasks,
    },
    diagnostics::Doctor,
    intake::{EventWriter, IngestIntake, Quarantine, QuarantineFlusher, Reverifier, WebhookIntake},
    maintenance::{
        ClockMonitor, HealthMonitor, KeyReporter, OrphanDetector, RetentionTask, RotationUsageLog,
        SinkChangeDetector, StoreMonitor, StoreRepairTask, TemplateRecorder, select_store_key,
    },
    outbound::OutboundClient,
    scheduler::{
        Scheduler,
        TaskScope::{EveryNode, Leader},
    },
    task::{FunctionTask, TaskGroup},
    telemetry::{Metrics, Signals, StoreHealth, TimeSeries, WatermarkTracker},
};

/// Added to the longest sink timeout, for committing the last outcomes at shutdown.
const SHUTDOWN_COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// The arguments of [`Engine::start`].
pub struct EngineDependencies {
    pub config: Config,
    pub store: Store,
    pub keyring: Keyring,
    pub clock: Clock,
    pub transport: Arc<dyn Transport>,
    /// The maximum number of attempts in flight across all queues.
    pub max_sockets: usize,
}

/// The components of a running engine. Wiring code clones the ones that it needs, and no component
/// holds the `Engine` itself.
pub struct Engine {
    pub store: Store,
    pub clock: Clock,
    pub id_generator: Arc<IdGenerator>,
    pub keyring: Arc<Keyring>,
    pub registry: Registry,
    pub client: OutboundClient,
    pub signals: Arc<Signals>,
    pub metrics: Arc<Metrics>,
    pub store_health: Arc<StoreHealth>,
    pub time_series: Arc<TimeSeries>,
    pub watermarks: Arc<WatermarkTracker>,
    pub rotation_usage: Arc<RotationUsageLog>,
    pub definition_sync: Arc<DefinitionSync>,
    pub queue_control: Arc<QueueControl>,
    pub webhook_intake: Arc<WebhookIntake>,
    pub ingest_intake: Arc<IngestIntake>,
    pub quarantine: Arc<Quarantine>,
    pub reverifier: Arc<Reverifier>,
    pub doctor: Arc<Doctor>,
    event_writer: Arc<EventWriter>,
    orphan_detector: Arc<OrphanDetector>,
    dispatcher: DispatcherHandle,
    /// `None` on SQLite, where this process owns every queue.
    membership: Option<Arc<Membership>>,
    leadership: Arc<Leadership>,
    tasks: TaskGroup,
}

impl Engine {
    pub async fn start(dependencies: EngineDependencies) -> Result<Self, ConfigureError> {
        let EngineDependencies { config, store, keyring, clock, transport, max_sockets } =
            dependencies;
        select_store_key(&store, &keyring).await?;
        let mut managed_records = ManagedRecords::default();
        managed_records.apply_records(store.records().list_records_after(0).await?, &keyring)?;
        let registry = Registry::new(Snapshot::build(config, managed_records, &store, None).await?);

        let (dispatcher, command_receiver) = DispatcherHandle::new();
        let (committer, write_queues) = Committer::new(store.cluster().is_some());
        let engine =
            Self::new(store, clock, keyring.into(), registry, transport, dispatcher, committer);
        engine.load_state().await?;

        let Self { store, store_health, metrics, dispatcher, tasks, .. } = &engine;
        let writer = Arc::new(CommitWriter::new(
            store.clone(),
            store_health.clone(),
            metrics.clone(),
            dispatcher.clone(),
        ));
        write_queues.into_iter().for_each(|queue| tasks.spawn(writer.clone().run(queue)));
        engine.spawn_dispatcher(command_receiver, max_sockets);
        let scheduler = Scheduler { tasks: tasks.clone(), leadership: engine.leadership.clone() };
        engine.schedule_monitoring_tasks(&scheduler);
        engine.schedule_store_tasks(&scheduler);
        if let Some(membership) = &engine.membership {
            engine.schedule_cluster_tasks(&scheduler, membership);
        }
        Ok(engine)
    }

    /// Stops starting attempts, and waits until those in flight are recorded and all leases are
    /// released. Events are still accepted.
    pub async fn finish_attempts(&self) {
        let attempt_timeout = self.registry.snapshot().max_sink_timeout();
        self.queue_control.finish_attempts(attempt_timeout + SHUTDOWN_COMMIT_TIMEOUT).await;
    }

    /// Stops all tasks. For a graceful shutdown, call [`Engine::finish_attempts`] first.
    pub async fn stop(&self) {
        let flush_buffers = async {
            self.quarantine.flush().await?;
            self.signals.sync(|_| true).await?;
            self.time_series.flush().await?;
            self.watermarks.save_all_watermarks().await
        };
        timeout(SHUTDOWN_FLUSH_TIMEOUT, flush_buffers).await.ok();
        self.tasks.stop().await;
        if let Some(membership) = &self.membership {
            membership.leave_cluster().await;
        }
    }

    fn new(
        store: Store,
        clock: Clock,
        keyring: Arc<Keyring>,
        registry: Registry,
        transport: Arc<dyn Transport>,
        dispatcher: DispatcherHandle,
        committer: Committer,
    ) -> Self {
        let (id_generator, metrics) = (Arc::<IdGenerator>::default(), Arc::<Metrics>::default());
        let signals = Arc::new(Signals::new(store.clone(), clock.clone()));
        let on_cluster_event = {
            let dispatcher = dispatcher.clone();
            move |event| dispatcher.send(Command::from(event))
        };
        let membership =
            Membership::new(store.clone(), clock.clone(), id_generator.clone(), on_cluster_event)
                .map(Arc::new);
        let queue_control =
            Arc::new(QueueControl::new(store.clone(), dispatcher.clone(), membership.clone()));
        let orphan_detector = Arc::new(OrphanDetector {
            queue_control: queue_control.clone(),
            template_recorder: TemplateRecorder::new(store.clone(), clock.clone()),
            route_check_trigger: Arc::default(),
            store: store.clone(),
            registry: registry.clone(),
            signals: signals.clone(),
        });
        let event_writer =
            Arc::new(EventWriter { store: store.clone(), clock: clock.clone(), committer });
        let webhook_intake = Arc::new(WebhookIntake::new(
            store.clone(),
            clock.clone(),
            id_generator.clone(),
            registry.clone(),
            signals.clone(),
            event_writer.clone(),
        ));
        let quarantine = Arc::new(Quarantine::new(
            store.clone(),
            clock.clone(),
            id_generator.clone(),
            keyring.clone(),
        ));
        Self {
            client: OutboundClient { transport: transport.clone(), clock: clock.clone() },
            store_health: Arc::new(StoreHealth::new(store.clone(), clock.clone(), signals.clone())),
            time_series: Arc::new(TimeSeries::new(store.clone(), clock.clone(), registry.clone())),
            watermarks: Arc::new(WatermarkTracker::new(
                store.clone(),
                registry.clone(),
                metrics.clone(),
                signals.clone(),
            )),
            rotation_usage: Arc::new(RotationUsageLog {
                store: store.clone(),
                clock: clock.clone(),
                registry: registry.clone(),
                unsaved_uses: Default::default(),
            }),
            definition_sync: Arc::new(DefinitionSync::new(
                store.clone(),
                keyring.clone(),
                registry.clone(),
                signals.clone(),
                membership.clone(),
                dispatcher.clone(),
                orphan_detector.clone(),
            )),
            queue_control,
            ingest_intake: Arc::new(IngestIntake {
                store: store.clone(),
                clock: clock.clone(),
                id_generator: id_generator.clone(),
                keyring: keyring.clone(),
                registry: registry.clone(),
                event_writer: event_writer.clone(),
            }),
            reverifier: Arc::new(Reverifier::new(
                store.clone(),
                keyring.clone(),
                registry.clone(),
                signals.clone(),
                quarantine.clone(),
                webhook_intake.clone(),
            )),
            doctor: Arc::new(Doctor {
                store: store.clone(),
                clock: clock.clone(),
                keyring: keyring.clone(),
                registry: registry.clone(),
                signals: signals.clone(),
                transport,
            }),
            leadership: Arc::new(Leadership::new(store.clone(), signals.clone())),
            tasks: TaskGroup::default(),
            store,
            clock,
            id_generator,
            keyring,
            registry,
            signals,
            metrics,
            webhook_intake,
            quarantine,
            event_writer,
            orphan_detector,
            dispatcher,
            membership,
        }
    }

    /// Reads what must be known before the first attempt, and joins the cluster.
    async fn load_state(&self) -> Result<(), StoreError> {
        self.queue_control.reload_paused_sinks().await?;
        match &self.membership {
            Some(membership) => membership.publish_snapshot(&self.registry.snapshot()).await?,
            None => self.id_generator.resume(0, self.store.history().get_max_row_id().await?),
        }
        self.leadership.refresh().await?;
        self.signals.sync(|_| false).await?;
        // A successful start implies that these conditions have ended.
        for code in [SignalCode::ConfigRejected, SignalCode::SecretsUnavailable] {
            self.signals.resolve(&code.into());
        }
        Ok(())
    }

    fn spawn_dispatcher(
        &self,
        command_receiver: mpsc::UnboundedReceiver<Command>,
        max_sockets: usize,
    ) {
        let Self {
            store,
            clock,
            id_generator,
            keyring,
            registry,
            client,
            signals,
            membership,
            dispatcher,
            tasks,
            ..
        } = self;
        let committer = self.event_writer.committer.clone();
        let workers = QueueWorkers {
            attempt_runner: Arc::new(AttemptRunner {
                store: store.clone(),
                route_check_trigger: self.orphan_detector.route_check_trigger.clone(),
                clock: clock.clone(),
                client: client.clone(),
                digest_builder: DigestBuilder { store: store.clone(), clock: clock.clone() },
                membership: membership.clone(),
                dispatcher: dispatcher.clone(),
            }),
            store_tasks: Arc::new(StoreTasks {
                store: store.clone(),
                clock: clock.clone(),
                id_generator: id_generator.clone(),
                keyring: keyring.clone(),
                registry: registry.clone(),
                signals: signals.clone(),
                tasks: tasks.clone(),
                dispatcher: dispatcher.clone(),
            }),
            signals: signals.clone(),
            record_outcome: Box::new(move |outcome| committer.record_outcome(outcome)),
        };
        let dispatcher = Dispatcher::new(
            clock.clone(),
            registry.clone(),
            membership.clone(),
            dispatcher.clone(),
            workers,
            max_sockets,
        );
        tasks.spawn(dispatcher.run(command_receiver));
    }

    fn schedule_monitoring_tasks(&self, scheduler: &Scheduler) {
        let Self {
            store,
            clock,
            id_generator,
            registry,
            client,
            signals,
            metrics,
            store_health,
            watermarks,
            leadership,
            tasks,
            ..
        } = self;

        let alert_sender = AlertSender::new(
            store.clone(),
            clock.clone(),
            id_generator.clone(),
            registry.clone(),
            client.clone(),
            metrics.clone(),
            tasks.clone(),
        );
        let task = AlertScheduler::new(
            store.clone(),
            clock.clone(),
            registry.clone(),
            signals.clone(),
            store_health.clone(),
            leadership.clone(),
            alert_sender.into(),
        );
        scheduler.add_task("send-alerts", Duration::from_secs(5), EveryNode, task);

        let task = HealthMonitor::new(
            store.clone(),
            clock.clone(),
            registry.clone(),
            signals.clone(),
            watermarks.clone(),
        );
        scheduler.add_task("check-health", Duration::from_secs(5), Leader, task);

        let task = FunctionTask::new(&self.orphan_detector, async |orphan_detector| {
            orphan_detector.report_orphaned_deliveries().await
        });
        scheduler.add_task("report-orphaned-deliveries", Duration::from_mins(1), EveryNode, task);

        let registry = registry.clone();
        let task = FunctionTask::new(signals, move |signals| {
            let alert_cooldown = registry.snapshot().config.alerts.cooldown;
            async move { signals.prune_resolved(alert_cooldown).await }
        });
        scheduler.add_task("prune-signals", Duration::from_hours(1), Leader, task);

        let task = FunctionTask::new(&self.orphan_detector, async |orphan_detector| {
            orphan_detector.check_held_routes().await
        });
        let task = task.with_trigger(|orphan_detector| &orphan_detector.route_check_trigger);
        scheduler.add_task("check-held-routes", Duration::from_mins(1), EveryNode, task);

        let queue_control = self.queue_control.clone();
        let detector = SinkChangeDetector::new(store.clone(), self.registry.clone(), queue_control);
        let task =
            FunctionTask::new(&Arc::new(detector), async |detector| detector.check_sinks().await);
        scheduler.add_task("check-sink-changes", Duration::from_secs(5), EveryNode, task);

        let task = FunctionTask::new(watermarks, async |watermarks| {
            watermarks.save_changed_watermarks().await
        });
        scheduler.add_task("save-watermarks", Duration::from_secs(5), EveryNode, task);

        let task = FunctionTask::new(&self.time_series, async |series| series.flush().await);
        scheduler.add_task("flush-time-series", Duration::from_secs(5), EveryNode, task);

        let task =
            FunctionTask::new(&self.rotation_usage, async |log| log.save_old_value_uses().await);
        scheduler.add_task("save-rotation-usage", Duration::from_secs(1), EveryNode, task);
    }

    fn schedule_store_tasks(&self, scheduler: &Scheduler) {
        let Self { store, clock, registry, signals, metrics, store_health, dispatcher, .. } = self;

        let interval = match self.membership {
            // Polling is the fallback for lost notifications.
            Some(_) => Duration::from_millis(250),
            // Polling only finds queues that did not fit in the dispatcher's schedule.
            None => Duration::from_secs(30),
        };
        for kind in DestinationKind::ALL {
            let task = QueuePoller::new(store.clone(), dispatcher.clone(), kind);
            scheduler.add_task("poll-queues", interval, EveryNode, task);
        }

        let task =
            ClockMonitor::new(store.clone(), clock.clone(), signals.clone(), dispatcher.clone());
        scheduler.add_task("correct-clock-steps", Duration::from_secs(1), EveryNode, task);

        let task = RetentionTask::new(
            store.clone(),
            clock.clone(),
            registry.clone(),
            signals.clone(),
            metrics.clone(),
            store_health.clone(),
        );
        scheduler.add_task("apply-retention", Duration::from_secs(1), Leader, task);

        let task = StoreRepairTask::new(store.clone(), dispatcher.clone());
        let store_monitor = Arc::new(StoreMonitor {
            unrepaired_error: task.unrepaired_error.clone(),
            store: store.clone(),
            clock: clock.clone(),
            signals: signals.clone(),
            store_health: store_health.clone(),
        });
        scheduler.add_task("repair-store", Duration::from_secs(1), EveryNode, task);
        self.tasks.spawn(store_monitor.clone().resolve_repaired_damage());
        let task = FunctionTask::new(&store_monitor, async |monitor| monitor.report_faults().await);
        scheduler.add_task("report-store-faults", Duration::from_secs(1), EveryNode, task);

        let task = QuarantineFlusher::new(self.quarantine.clone());
        scheduler.add_task("flush-quarantine", Duration::from_secs(1), EveryNode, task);

        let task = FunctionTask::new(&self.quarantine, async |quarantine| {
            quarantine.delete_expired_requests().await
        });
        scheduler.add_task("expire-quarantine", Duration::from_mins(1), EveryNode, task);

        let task = FunctionTask::new(&self.event_writer, async |writer| {
            writer.delete_orphaned_chunked_bodies().await
        });
        scheduler.add_task("delete-orphaned-bodies", Duration::from_hours(1), EveryNode, task);

        let (store, clock, transport) =
            (store.clone(), clock.clone(), self.client.transport.clone());
        let task = FunctionTask::new(&Arc::new(store), move |store| {
            transport.close_idle_connections();
            let now = clock.now();
            async move { store.run_maintenance(now).await }
        });
        scheduler.add_task("release-expired-resources", Duration::from_secs(5), EveryNode, task);
    }

    fn schedule_cluster_tasks(&self, scheduler: &Scheduler, membership: &Arc<Membership>) {
        let task =
            FunctionTask::new(membership, async |membership| membership.renew_leases().await)
                .with_trigger(|membership| &membership.heartbeat_trigger);
        scheduler.add_task("send-heartbeat", Duration::from_secs(1), EveryNode, task);

        // Separate from the heartbeat, because this can wait behind slow queries for a connection.
        let queue_control = self.queue_control.clone();
        let task = FunctionTask::new(membership, move |membership| {
            let queue_control = queue_control.clone();
            async move { queue_control.apply_cluster_changes(&membership).await }
        });
        let task = task.with_trigger(|membership| &membership.version_trigger);
        scheduler.add_task("apply-cluster-changes", Duration::from_secs(1), EveryNode, task);

        let task = FunctionTask::new(membership, async |membership| {
            membership.listen_for_notifications().await
        });
        scheduler.add_task("receive-notifications", Duration::from_secs(1), EveryNode, task);

        // The interval makes notifications go out in batches under load.
        let task =
            FunctionTask::new(membership, async |membership| membership.send_notifications().await);
        scheduler.add_task("send-notifications", Duration::from_millis(2), EveryNode, task);

        let task =
            FunctionTask::new(&self.leadership, async |leadership| leadership.refresh().await);
        scheduler.add_task("refresh-leadership", Duration::from_secs(1), EveryNode, task);

        // The interval is the fallback for lost notifications.
        let definition_sync = self.definition_sync.clone();
        let task = FunctionTask::new(membership, move |_| {
            let definition_sync = definition_sync.clone();
            async move { definition_sync.sync_definitions().await.map(drop) }
        });
        let task = task.with_trigger(|membership| &membership.definitions_trigger);
        scheduler.add_task("sync-definitions", Duration::from_millis(500), EveryNode, task);

        let task =
            KeyReporter::new(self.store.clone(), self.keyring.clone(), self.id_generator.clone());
        scheduler.add_task("report-keys", Duration::from_secs(1), EveryNode, task);
    }
}
