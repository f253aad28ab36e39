//! The request and response types of the API, shared by the server and the CLI. Their doc comments
//! are the descriptions in the OpenAPI document.

mod changes;
mod definitions;
mod deliveries;
mod diagnostics;
mod doctor;
mod dry_run;
mod errors;
mod events;
mod filters;
mod github;
mod ingest;
mod serializers;
mod tokens;

pub use crate::{
    changes::{
        Action, ChangeResponse, Credentials, Effect, Plan, PlanHandle, Preview, PreviewQuery,
        Receipt, ResourceKind,
    },
    definitions::{
        ApplyManifestRequest, CreateDefinitionRequest, CredentialKind, DefinitionView,
        ExpectedRevision, FinishRotationRequest, Manifest, Owner, RenameRequest, RotateRequest,
        Rotation, UpdateSettingsRequest,
    },
    deliveries::{
        AcknowledgementInput, AttemptView, BulkAcknowledgeRequest, BulkReplayRequest,
        DeadLetterGroupView, DeadLetterList, DeadLetterView, DeliveryTotals, DeliveryView,
        ReplayOptions, ReplayRequest, ReverifyRequest, SecretOverride,
    },
    diagnostics::{
        AlertView, HealthView, RejectedRequestView, RetentionView, SignalQuery, SignalStatus,
        SignalView, SinkHealthView, SourceHealthView,
    },
    doctor::{CheckResult, CheckStatus},
    dry_run::{
        ExplainRequest, ExplainedDelivery, ExplainedEvent, ExplainedSignal, Explanation,
        InjectedEvent, InjectionResult, RedactedRequest, SampleRequest, SinkTestResult,
        Verification,
    },
    errors::{ErrorBody, ErrorCode, ErrorDetail, RATE_LIMIT_RESET_HEADER, UNKNOWN_ROUTE_HEADER},
    events::{BulkEraseRequest, EventIds, EventView},
    filters::{Filter, Pagination, SearchQuery, SourceFilter},
    github::{
        accounts::{AccountView, GithubAuth, NewAccount},
        fleets::{Fleet, ListRepositoriesRequest},
        hook_target::HookTarget,
        hooks::{
            AdoptHookRequest, AuthOnlyRequest, CreateHookRequest, DeleteHookRequest,
            HandoffRequest, HookReport, HookState, HookView, RotateHookRequest,
            SetHookEventsRequest, SyncHookRequest,
        },
        server_url::ServerUrl,
    },
    ingest::{IngestEventInput, IngestResponse, IngestResult},
    tokens::{LoginLink, NewToken, PrincipalView, RotateTokenRequest, TokenView},
};
