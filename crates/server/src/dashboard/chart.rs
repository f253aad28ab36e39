//! Bar charts, as SVG.

use askama::Template;
use hookrelay_engine::TimeBucket;
use hookrelay_model::Time;

use super::formatting::*;

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    title: &'static str,
    css_class: &'static str,
    series_names: &'static [&'static str],
    /// The text alternative for screen readers.
    summary: String,
    y_labels: [String; 3],
    x_labels: Vec<Time>,
    bars: Vec<Bar>,
}

/// Heights range from 0 to 100. The front bar is drawn over the back bar, and is a subset of it.
struct Bar {
    label: String,
    back_height: f64,
    front_height: f64,
}

pub fn build_traffic_chart(buckets: &[TimeBucket]) -> Chart {
    let get_values = |bucket: &TimeBucket| [bucket.received_count() as f64, 0.0];
    Chart::new(
        ("Traffic", "traffic"),
        &["Events received"],
        buckets,
        get_values,
        format_count_value,
    )
}

pub fn build_failure_chart(buckets: &[TimeBucket]) -> Chart {
    let get_values =
        |bucket: &TimeBucket| [bucket.failed_count() as f64, bucket.dead_count() as f64];
    Chart::new(
        ("Failures", "failures"),
        &["Failed attempts", "Dead deliveries"],
        buckets,
        get_values,
        format_count_value,
    )
}

pub fn build_latency_chart(buckets: &[TimeBucket]) -> Chart {
    let get_values = |bucket: &TimeBucket| {
        [0.95, 0.5].map(|quantile| bucket.latency_quantile_ms(quantile).unwrap_or(0.0))
    };
    let series_names = &["95th percentile", "Median"];
    Chart::new(
        ("Latency, estimated", "latency"),
        series_names,
        buckets,
        get_values,
        |milliseconds| milliseconds.to_display_text(),
    )
}

fn format_count_value(number: f64) -> String {
    (number as u64).format_count()
}

/// Returns the smallest even multiple of a power of ten that is at least `max_value`, so that the
/// axis midpoint is also a round number.
fn round_axis_maximum(max_value: f64) -> f64 {
    let power_of_ten = 10_f64.powf(max_value.max(1.0).log10().floor());
    let mut candidates = [2.0, 4.0, 6.0, 8.0].into_iter().map(|step| step * power_of_ten);
    candidates.find(|axis_maximum| *axis_maximum >= max_value).unwrap_or(10.0 * power_of_ten)
}

impl Chart {
    fn is_empty(&self) -> bool {
        self.bars.iter().all(|bar| bar.back_height + bar.front_height == 0.0)
    }

    fn new(
        (title, css_class): (&'static str, &'static str),
        series_names: &'static [&'static str],
        buckets: &[TimeBucket],
        get_values: fn(&TimeBucket) -> [f64; 2],
        format_value: fn(f64) -> String,
    ) -> Self {
        let axis_maximum =
            round_axis_maximum(buckets.iter().flat_map(get_values).fold(0.0, f64::max));
        let format_series_values = |bucket: &TimeBucket| {
            let named_values = series_names.iter().zip(get_values(bucket));
            named_values
                .map(|(name, value)| format!("{name}: {}", format_value(value)))
                .collect::<Vec<_>>()
        };
        // A non-zero value gets a height of at least 1, so that it stays visible.
        let scale_height = |value: f64| {
            if value > 0.0 { (100.0 * value / axis_maximum).round().max(1.0) } else { 0.0 }
        };
        let build_bar = |bucket: &TimeBucket| {
            let [back_height, front_height] = get_values(bucket).map(scale_height);
            let start_label = format_utc(bucket.start, "%b %-d, %H:%M UTC");
            Bar {
                label: format!("{start_label}\n{}", format_series_values(bucket).join("\n")),
                back_height,
                front_height,
            }
        };
        Self {
            title,
            css_class,
            series_names,
            summary: format!(
                "In the whole period. {}",
                format_series_values(&TimeBucket::sum(buckets)).join(". ")
            ),
            y_labels: [axis_maximum, axis_maximum / 2.0, 0.0].map(format_value),
            x_labels: buckets
                .iter()
                .step_by(buckets.len().div_ceil(2).max(1))
                .map(|bucket| bucket.start)
                .collect(),
            bars: buckets.iter().map(build_bar).collect(),
        }
    }
}
