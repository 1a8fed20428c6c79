__all__:
  BadInput: [subclass of RaykornError, subclass of ValueError, subclass of Exception, subclass of BaseException, exit status 2]
  Client: []
  Forbidden: [subclass of BadInput, subclass of RaykornError, subclass of ValueError, subclass of Exception, subclass of BaseException, exit status 2]
  JobFailed: [subclass of RaykornError, subclass of Exception, subclass of BaseException, exit status 1]
  NotFound: [subclass of BadInput, subclass of RaykornError, subclass of ValueError, subclass of Exception, subclass of BaseException, exit status 2]
  RaykornError: [subclass of Exception, subclass of BaseException, exit status 1]
  Unavailable: [subclass of RaykornError, subclass of Exception, subclass of BaseException, exit status 3]
Client():
  url: [position 1, default None]
  token: [position 2, default None]
Client.cancel():
  id: [position 1, required]
Client.close(): {}
Client.executor(): {}
Client.job():
  id: [position 1, required]
Client.jobs():
  finished: [position 1, default False]
Client.logs():
  id: [position 1, required]
  follow: [position 2, default False]
  attempt: [position 3, default None]
Client.submit():
  command: [position 1, required]
Client.submit_spec():
  spec: [position 1, required]
Client.wait():
  id: [position 1, required]
  timeout: [position 2, default None]
with Client: {}
