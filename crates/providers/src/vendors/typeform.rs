//! Typeform.

use std::collections::HashMap;

use hookrelay_model::{
    Json,
    hmac::{HmacScheme, TimestampFormat},
};

use crate::{
    DescribedEvent, Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor,
    describe::EventContext,
};

pub static PROVIDER: Provider = Provider {
    name: "typeform",
    instructions: SetupInstructions::with_generated_secret(
        "In the form's webhooks, paste the URL and the secret.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(HmacScheme::sha256().header("typeform-signature").base64())
    }),
    // Typeform documents `event_id` as the id of "the webhook", not of the event.
    id_extractors: &[IdExtractor::NonUniqueField("event_id")],
    get_event_type: |event| event.render("{event_type}"),
    build_description,
    sample_template: include_str!("../../samples/typeform.http"),
    ..Provider::DEFAULTS
};

/// Each answer repeats its question, so without a limit the work could be quadratic in the payload
/// size.
const MAX_ANSWERS: usize = 500;

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let response = event.at_path("form_response");
    let title = match event.event_type {
        "form_response_partial" => "Partial response: {definition.title|form_id}",
        _ => "New response: {definition.title|form_id}",
    };
    let mut builder =
        response.start_description(title)?.time("{submitted_at}", TimestampFormat::Rfc3339);
    if event.include_body {
        let fields = response.json.get_path("definition.fields").items();
        let questions: HashMap<_, _> =
            fields.map(|field| (field.get("id").raw(), field.get("title").as_text())).collect();
        for json in response.json.get("answers").items().take(MAX_ANSWERS) {
            let question =
                questions.get(json.get_path("field.id").raw()).and_then(Option::as_deref);
            let choices: Vec<_> = json
                .get_path("choices.labels")
                .items()
                .chain([json.get_path("choices.other")])
                .filter_map(Json::as_text)
                .collect();
            let variables =
                [("question", question.unwrap_or("")), ("choices", &choices.join(", "))];
            builder = builder.add_paragraph_from(
                EventContext { json, ..event }.with_variables(&variables),
                "**{$question|field.ref|field.id:first_line}**\n\n{text|email|number|boolean|date\
                 |url|file_url\
                 |phone_number|choice.label|choice.other|$choices|payment.amount}",
            );
        }
    }
    let results_link = "https://admin.typeform.com/form/{form_id:url_encode}/results#responses";
    Some(builder.url_if_unset("{response_url}").url_if_unset(results_link).build())
}
