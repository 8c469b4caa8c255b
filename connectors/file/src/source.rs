//! The [`Source`] trait for files.

use std::sync::Arc;

use async_trait::async_trait;
use frazil_connector_api::{
    Attachment, Boundary, Checkup, Context, Error, FeedWriter, FollowRequest, PipelineId, Position, Purpose, Result,
    Selection, Snapshot, Source, TableSchema,
};

use crate::files::Files;
use crate::position::FilePosition;
use crate::stream::{Outlet, Stream};

/// A file, folder or glob of Debezium JSON lines.
pub struct FileSource {
    files: Files,
    selection: Selection,
}

impl FileSource {
    /// Does not touch the files yet.
    pub fn new(path: impl Into<String>, selection: Selection) -> Self {
        Self { files: Files(path.into()), selection }
    }

    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(Files) -> Result<T> + Send + 'static) -> Result<T> {
        let files = self.files.clone();
        tokio::task::spawn_blocking(move || work(files)).await.or_bug()?
    }
}

#[async_trait]
impl Source for FileSource {
    fn default_name(&self) -> String {
        self.files.stem()
    }

    async fn probe(&self, purpose: Purpose) -> Result<()> {
        if purpose != Purpose::Follow {
            return Err(Error::usage("change files hold no tables to copy or to compare with")
                .remedy("use `frazil run --once` to load them"));
        }
        self.blocking(|files| files.check()).await
    }

    async fn check(&self, pipeline: &PipelineId, floor: Option<&Position>, _: &[Arc<TableSchema>]) -> Result<Checkup> {
        let opened = async {
            self.probe(Purpose::Follow).await?;
            self.attach(pipeline, floor, Purpose::Follow).await
        };
        Ok(Checkup { findings: opened.await.err().map(Into::into).into_iter().collect(), ..Checkup::default() })
    }

    async fn attach(&self, _: &PipelineId, floor: Option<&Position>, _: Purpose) -> Result<Attachment> {
        let mut floor: FilePosition = floor.map(Position::decode).transpose()?.unwrap_or_default();
        self.blocking(move |files| floor.reopen(&files.list()?).map(|_| Attachment::default())).await
    }

    async fn detach(&self, _: &PipelineId) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn snapshot(&self, _: &[Arc<TableSchema>]) -> Result<Box<dyn Snapshot>> {
        Err(Error::bug("files have no snapshot"))
    }

    async fn follow(&self, _: &PipelineId, request: FollowRequest, feed: FeedWriter) -> Result<()> {
        let (selection, outlet) = (self.selection.clone(), Outlet { feed, runtime: tokio::runtime::Handle::current() });
        let stream = self.blocking(move |files| Stream::open(files, selection, &request, outlet)).await?;
        let thread = std::thread::Builder::new().name("file-log".into());
        thread.spawn(move || stream.run()).map(drop).context("cannot start a thread")
    }

    async fn head(&self) -> Result<Boundary> {
        self.blocking(|files| {
            let mut end = FilePosition::default();
            for file in files.list()?.into_iter().rev() {
                if let offset @ 1.. = file.text_bytes()? {
                    end = FilePosition { file: file.name, offset, ..end };
                    break;
                }
            }
            Ok(Boundary { position: Position::encode(&end)?, time: None })
        })
        .await
    }

    fn covers(&self, position: &Position, other: &Position) -> bool {
        match (position.decode::<FilePosition>(), other.decode::<FilePosition>()) {
            (Ok(position), Ok(other)) => position.place() >= other.place(),
            _ => false,
        }
    }
}
