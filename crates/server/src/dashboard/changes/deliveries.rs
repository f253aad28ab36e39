//! Confirmation forms for replaying, cancelling and acknowledging deliveries.

use hookrelay_api_types::{AcknowledgementInput, Filter, ReplayOptions, SearchQuery};
use hookrelay_control::{Change, DefinitionKind, DeliverySelector, Error};
use hookrelay_model::{AcknowledgementReason, Reason, Status};

use super::ChangeForm;
use crate::dashboard::{
    form::{Control, Field, build_options, split_list},
    formatting::*,
    pages::{
        definitions::build_definition_path,
        events::{build_filter_query, parse_filters},
    },
    request_context::{AuthenticatedRequest, build_first_page_pagination},
};

/// Limit on the deliveries selected by a text search. A selection by filters alone has no limit.
const MAX_SEARCH_MATCHES: usize = 1000;
pub const CAPPED_NOTICE: &str = "The selection reached its limit, and older events may match too. Replay again \
         afterwards to include them.";

/// Returns `None` if `change_name` is not a change to deliveries.
pub(super) async fn build_change_form(
    request: &AuthenticatedRequest,
    change_name: &str,
) -> Result<Option<ChangeForm>, Error> {
    let (params, default_form) =
        (&request.params, ChangeForm { back_path: "attention".into(), ..ChangeForm::default() });
    let form = match change_name {
        "replay" => {
            let (selector, hidden_fields, is_capped) = select_dead_deliveries(request).await?;
            ChangeForm {
                change: Some(Change::Replay {
                    selector,
                    secret: None,
                    options: parse_replay_options(request),
                }),
                fields: vec![build_checkbox(
                    "include_resolved",
                    "Acknowledged and cancelled deliveries",
                    "Replay them too",
                )],
                title: "Replay dead deliveries".into(),
                description: "They are sent again with the current templates and secrets, and keep \
                     their ids. Deliveries that are no longer dead are skipped.",
                count_label: "Dead deliveries that match",
                button_label: "Replay them",
                success_message: "Replayed",
                back_path: format!("events?{}", build_filter_query(params, "", "")),
                success_path: Some(format!("events?{}", build_query_without_status(request))),
                hidden_fields,
                is_capped,
                ..default_form
            }
        }
        "acknowledge" => {
            let (selector, hidden_fields, is_capped) = select_dead_deliveries(request).await?;
            let change =
                Change::Acknowledge { selector, acknowledgement: parse_acknowledgement(request)? };
            let count_label = "Dead deliveries that match";
            ChangeForm {
                count_label,
                hidden_fields,
                is_capped,
                ..build_acknowledge_form(change, "dead deliveries")
            }
        }
        "acknowledge-signal" => {
            let (signal_id, acknowledgement) =
                (params.get_text("signal").into(), parse_acknowledgement(request)?);
            build_acknowledge_form(
                Change::AcknowledgeSignal { signal: signal_id, acknowledgement },
                "a signal",
            )
        }
        "verify-again" => ChangeForm {
            change: Some(Change::VerifyAgain {
                source: params.get("source"),
                force: parse_replay_options(request).force,
            }),
            title: "Verify rejected requests again".into(),
            description: "Correct the source’s secret first. Requests that then pass become events and \
                 are delivered. The others stay rejected.",
            count_label: "Requests that pass now",
            button_label: "Accept them",
            success_message: "Accepted",
            back_path: params.get("source").map_or(default_form.back_path, |source_name| {
                build_definition_path(DefinitionKind::Source, &source_name)
            }),
            ..default_form
        },
        "replay-one" | "send-again" | "cancel" | "acknowledge-one" => {
            build_single_delivery_form(request, change_name).await?
        }
        _ => return Ok(None),
    };
    Ok(Some(form))
}

async fn build_single_delivery_form(
    request: &AuthenticatedRequest,
    change_name: &str,
) -> Result<ChangeForm, Error> {
    let delivery = request
        .control()
        .history
        .get_delivery(&request.principal, request.params.get_text("delivery"))
        .await?;
    let selector = DeliverySelector::One { delivery: delivery.id.to_string() };
    let mut options = parse_replay_options(request);
    options.force |= change_name == "send-again";
    let form = match change_name {
        "acknowledge-one" => build_acknowledge_form(
            Change::Acknowledge { selector, acknowledgement: parse_acknowledgement(request)? },
            "a dead delivery",
        ),
        "cancel" => ChangeForm {
            change: Some(Change::Cancel { selector }),
            title: format!("Cancel the delivery to {}", delivery.sink),
            description: "It becomes dead, and can still be replayed.",
            button_label: "Cancel the delivery",
            is_destructive: true,
            success_message: "Cancelled",
            ..ChangeForm::default()
        },
        _ => ChangeForm {
            change: Some(Change::Replay { selector, secret: None, options }),
            title: format!("Send to {} again", delivery.sink),
            description: "It keeps its id, so a receiver that deduplicates may ignore it.",
            button_label: "Send again",
            success_message: "Replayed",
            ..ChangeForm::default()
        },
    };
    Ok(ChangeForm { back_path: format!("events/{}", delivery.event_id), ..form })
}

fn parse_replay_options(request: &AuthenticatedRequest) -> ReplayOptions {
    let [force, include_resolved] =
        ["force", "include_resolved"].map(|name| request.params.get_text(name) == "true");
    ReplayOptions { force, include_resolved }
}

fn build_checkbox(name: &str, label: &'static str, option_label: &str) -> Field {
    let options = build_options([("true", option_label)]);
    Field::new(name, label, "").with_control(Control::Checkboxes(options))
}

/// Returns the warning and the override for `count` deliveries that would arrive out of order.
pub(super) fn build_out_of_order_notice(count: u64) -> (String, Field) {
    let notice = format!(
        "Deliveries that would arrive after a later event with the same order key: {}. They are \
         not sent, and remain as dead letters.",
        count.format_count()
    );
    (notice, build_checkbox("force", "Out of order", "Send them anyway"))
}

fn parse_acknowledgement(request: &AuthenticatedRequest) -> Result<AcknowledgementInput, Error> {
    let reason = request.params.parse_value("reason")?.unwrap_or(AcknowledgementReason::Recovered);
    Ok(AcknowledgementInput { reason, note: request.params.get("note") })
}

fn build_acknowledge_form(change: Change, target_label: &str) -> ChangeForm {
    let reason_options = build_options([
        ("recovered", "Recovered in another way"),
        ("obsolete", "Obsolete"),
        ("accepted-loss", "Accepted as a loss"),
    ]);
    ChangeForm {
        change: Some(change),
        title: format!("Acknowledge {target_label}"),
        description: "This records that no further action is needed. Nothing is sent, and the history \
             is kept.",
        fields: vec![
            Field::new("reason", "Reason", "").with_control(Control::Select(reason_options)),
            Field::new("note", "Note", "Optional. Stored with the acknowledgement."),
        ],
        button_label: "Acknowledge",
        success_message: "Acknowledged",
        back_path: "attention".into(),
        ..ChangeForm::default()
    }
}

/// Returns the filter query without `status` and `cause`: replayed deliveries are no longer dead,
/// so those filters would hide them.
fn build_query_without_status(request: &AuthenticatedRequest) -> String {
    let mut params = request.params.clone();
    params.0.retain(|(parameter, _)| parameter != "cause");
    build_filter_query(&params, "status", "")
}

type DeliverySelection = (DeliverySelector, Vec<(&'static str, String)>, bool);

/// Returns the dead deliveries that match the event list's filters, the hidden fields that restrict
/// the POST to the previewed deliveries, and whether `MAX_SEARCH_MATCHES` was exceeded.
async fn select_dead_deliveries(
    request: &AuthenticatedRequest,
) -> Result<DeliverySelection, Error> {
    let (params, (filter, search)) = (&request.params, parse_filters(request)?);
    let until = filter.until.unwrap_or(request.context.state.clock.now());
    let excludes_dead = filter.status.is_some_and(|status| status != Status::Dead);
    let filter = Filter { status: Some(Status::Dead), until: Some(until), ..filter };
    if search == SearchQuery::default() && !excludes_dead {
        return Ok((DeliverySelector::Matching(filter), vec![("until", until.to_string())], false));
    }
    let (delivery_ids, is_capped): (Vec<_>, _) = if request.context.is_post() || excludes_dead {
        (
            split_list(params.get_text("deliveries")).map(Into::into).collect(),
            params.get_text("capped") == "true",
        )
    } else {
        search_dead_deliveries(request, &filter, &search).await?
    };
    let hidden_fields =
        vec![("deliveries", delivery_ids.join(",")), ("capped", is_capped.to_string())];
    Ok((DeliverySelector::Listed { deliveries: delivery_ids }, hidden_fields, is_capped))
}

/// Returns the ids of the dead deliveries that match, and whether `MAX_SEARCH_MATCHES` was
/// exceeded.
async fn search_dead_deliveries(
    request: &AuthenticatedRequest,
    filter: &Filter,
    search: &SearchQuery,
) -> Result<(Vec<String>, bool), Error> {
    let (mut delivery_ids, mut pagination) =
        (Vec::new(), build_first_page_pagination(MAX_SEARCH_MATCHES));
    loop {
        let listing = request
            .control()
            .history
            .search_events(&request.principal, filter, search, &pagination)
            .await?;
        let deliveries = listing.items.into_iter().flat_map(|event| event.deliveries);
        let matching_deliveries = deliveries.filter(|delivery| {
            let is_resolved =
                delivery.acknowledgement.is_some() || delivery.reason == Some(Reason::Cancelled);
            delivery.status == Status::Dead
                && filter.sink.as_ref().is_none_or(|sink| *sink == delivery.sink)
                && filter.cause.is_none_or(|reason| delivery.reason == Some(reason))
                && !(filter.attention && is_resolved)
        });
        delivery_ids.extend(matching_deliveries.map(|delivery| delivery.id.to_string()));
        if listing.next_cursor.is_none() || delivery_ids.len() > MAX_SEARCH_MATCHES {
            let is_capped = delivery_ids.len() > MAX_SEARCH_MATCHES;
            delivery_ids.truncate(MAX_SEARCH_MATCHES);
            return Ok((delivery_ids, is_capped));
        }
        pagination.cursor = listing.next_cursor;
    }
}
